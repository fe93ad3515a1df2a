# Dependency trees from DistilGPT2 on the English Web Treebank, with a structural probe of rank 64.
task: distance # or depth
data:
  name: en_ewt
backbone:
  name: distilbert/distilgpt2
  layer: -1 # the top; 0 is the embeddings
