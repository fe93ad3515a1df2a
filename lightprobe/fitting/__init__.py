"""Fitting and testing one bank of probes on one fold: what scores and interventions build on."""
