# Does DistilGPT2 use parts of speech? Erase them from each layer, and measure its own loss.
# docs/interventions.md says how to read the result.
task: upos
data:
  name: en_ewt
  limit: 500 # sentences of each split; null takes them all
backbone:
  name: distilbert/distilgpt2
probe:
  solver: exact
scores: []
interventions: [erase]
grid:
  backbone.layer: all
