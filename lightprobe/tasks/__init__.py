"""One module per family of tasks."""
