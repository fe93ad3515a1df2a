"""What `scores` can name: measures beyond a probe's test, such as DIBS and MDL.

A new one subclasses `base.Score`, as `epochs.py` does, and is listed in `registry.SCORES`. The
metrics of the test itself, such as accuracy and AUROC, are in `probes/metrics/`.

A score is read when a config is checked, so its module must import no torch.
"""
