"""Weights & Biases, as a view of the local files."""
