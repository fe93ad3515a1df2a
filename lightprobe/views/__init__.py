"""Ways to look at stored results: `terminal`, `report`, `wandb` and `warnings`.

They share the sentences in `text` and `replies`, and the figures' parts in `drawing` and `curves`.
"""
