"""What follows from each kind of label: the probe, its baselines and the reading of its outputs."""
