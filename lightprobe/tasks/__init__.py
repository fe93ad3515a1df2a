"""One file for each family of tasks. `config/task_entries.py` gives each task its name.

Shared            base, targets
`task: label`     table, with table_baselines, model_baselines and monitoring
Words in context  tagging, trees
Words alone       spelling, length_prompt
"""
