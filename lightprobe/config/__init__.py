"""From a YAML file and overrides to checked configs. Nothing here imports torch.

The keys         schema, with data_keys and backbone_keys, over keys; reference lists them
What they name   registry, task_entries and plugins
1. Reading       parsing
2. The grid      cells, whose `load_experiment` is the way in; checkpoints
3. Checking      rules
"""
