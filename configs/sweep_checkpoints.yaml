# Reduced to 1,000 sentences: when tags and trees appear while an LSTM is pretrained.
# docs/checkpoints.md has the command that pretrains it and keeps its checkpoints.
data:
  name: en_ewt
  limit: 1000
backbone:
  kind: lstm
scores: []
grid:
  task: [upos, parse]
  backbone.name: models/wikitext-lstm-1/checkpoints/*
  backbone.layer: all
