"""The networks inside probes, and fast ways to run them."""
