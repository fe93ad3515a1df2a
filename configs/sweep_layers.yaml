# Part-of-speech tags from every layer of DistilGPT2, three times over: 21 cells in 3 banks.
task: upos
data:
  name: en_ewt
backbone:
  name: distilbert/distilgpt2
grid:
  backbone.layer: all
  seed: [0, 1, 2]
workers: auto # one for each GPU, or this process alone
