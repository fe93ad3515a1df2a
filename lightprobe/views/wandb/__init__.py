"""Weights & Biases: `runs` for each cell, `study` for the whole, and `sharing` for what is sent."""
