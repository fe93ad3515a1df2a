"""Probe frozen language models: configs in, scores out.

    Ways in             cli and commands; from Python, api, tensors and callback
    A run               running, which shows its results through views
    What is measured    scores and interventions, over fitting and tasks
    Saved probes        inference
    Backbones, results  models and store
    Under them all      config, over outcome and metrics

A row imports only from those below it. docs/extending.md follows one run through them.

The public names are listed in `__init__.pyi`. They load on first use, which keeps torch out of
`--help` and config errors.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
