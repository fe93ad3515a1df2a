# Reduced: 1,000 sentences of each split. How do DIBS and the online code move with the rate?
data: {name: en_ewt, limit: 1000}
backbone: {name: distilbert/distilgpt2}
scores: [dibs, online]
grid:
  backbone.layer: all
  trainer.lr: [0.0001, 0.001, 0.01]
