"""From a YAML file and overrides to checked configs. Nothing here imports torch."""
