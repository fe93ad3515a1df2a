# Reduced: 1,000 sentences of each split. Does DIBS rank probes as the online code does?
# 16 layers of four models and their random twins make 32 probes for each task and protocol.
data: {name: en_ewt, limit: 1000}
scores: [dibs, online]
controls: [random]
grid: # Without an init_seed of its own, each LSTM would have the same twin.
  protocol: [sound, paper]
  task: [upos, distance]
  backbone:
    - {name: distilbert/distilgpt2}
    - {kind: lstm, name: models/wikitext-lstm-0, init_seed: 0}
    - {kind: lstm, name: models/wikitext-lstm-1, init_seed: 1}
    - {kind: lstm, name: models/wikitext-lstm-2, init_seed: 2}
  backbone.layer: all
