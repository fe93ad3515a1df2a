"""Views of a run as it goes: progress bars, and Weights & Biases."""
