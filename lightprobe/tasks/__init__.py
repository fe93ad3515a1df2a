"""One file for each family of tasks. `base` and `targets` hold what the families share."""
