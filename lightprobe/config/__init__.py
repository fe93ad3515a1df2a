"""From a YAML file and overrides to checked configs. Nothing here imports torch.

    The keys         schema, over keys; reference writes docs/config.md from them
    What they name   registry, task_entries and plugins
    1. Reading       parsing
    2. The grid      cells, whose `load_experiment` is the way in; checkpoints
    3. Checking      rules

A new key is one field in `schema.py`.
"""
