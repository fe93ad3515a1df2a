"""Hugging Face models. `backbone.py` joins these parts, and `in_memory.py` is its other form.

    The model     repository, checkpoint, adapters, loading, trials, token_table
    Its kernels   cpu_kernels, hub_kernels
    Its quirks    architectures
    Which it is   identity
    1. Tokens     token_reader, over tokenizer, chat_template, chat_parts and alignment; prompts
    2. States     forward, over states, sites and sharing
    3. Vectors    pooling
    Edits         editor and live_editing, over edit_points and hooks
    Watching      live_reading, over open_blocks; growing_text, over marker_trials
    Replies       generation

Making tokens needs no weights, and running the model sees no string.
"""
