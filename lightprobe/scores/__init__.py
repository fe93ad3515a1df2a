"""What `scores` can name, one to a file.

A score is read when a config is checked, so its module must import no torch.
"""
