"""The cache of extracted vectors, and batches from it."""
