"""A saved probe on new texts. Nothing here imports training."""
