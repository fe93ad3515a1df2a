"""Ways to look at stored results: the terminal, the report, W&B and the warnings."""
