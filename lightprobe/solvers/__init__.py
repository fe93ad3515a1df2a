"""How the weights of a bank of probes are found, and the fit that scores then measure.

A solver is read when a config is checked, so its module must import no torch.
"""
