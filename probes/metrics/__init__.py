"""The torchmetrics of a test, and their bootstrap."""
