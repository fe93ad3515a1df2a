"""What `scores` can name.

A score is read when a config is checked, so its module must import no torch.
"""
