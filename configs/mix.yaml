# Where in BERT do part-of-speech tags lie? A learned mix of its layers, as in Tenney et al. (2019).
task: upos # or deprel
data:
  name: en_ewt
backbone:
  name: google-bert/bert-base-cased
  layer: mix
scores: []
