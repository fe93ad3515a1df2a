"""The LightningModules, one for each family of probes, with their losses."""
