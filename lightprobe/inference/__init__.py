"""A saved probe on new texts. Nothing here imports training.

    Loaded with a probe       saved_probe, over probe_file, networks and answers
    Once a text is read       texts, model_check
    Once a model is edited    edits
    Once a model is watched   watch, over watched_model
    As a run saves its probe  from_config

The first row imports only torch and safetensors, so it imports the others where it needs them.
"""
