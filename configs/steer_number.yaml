# Does DistilGPT2 use a subject's number? Steer it at each layer, and see whether the verb follows.
# docs/interventions.md says how to read the result.
task: label
data:
  train: sample/subjects.csv # bundled and model-labelled, unless you have a file of this name
  group_column: noun
backbone:
  name: distilbert/distilgpt2
  pooling: last
probe:
  solver: means
scores: []
interventions: [steer]
steer:
  answers: { singular: " is", plural: " are" }
  strengths: [0.25, 0.5, 1, 1.5, 2]
grid:
  backbone.layer: all
