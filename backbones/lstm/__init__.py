"""Word-level LSTM language models: loading, converting and pretraining."""
