# Part-of-speech tags from DistilGPT2 on the English Web Treebank, with a linear probe.
task: upos # or xpos, deprel
data:
  name: en_ewt
backbone:
  name: distilbert/distilgpt2
  layer: -1 # the top; 0 is the embeddings
