# Dependency trees from XLNet on the English Web Treebank, with a structural probe of rank 64.
task: distance # or depth
data:
  name: en_ewt
backbone:
  name: xlnet/xlnet-base-cased
  layer: -1 # the top; 0 is the embeddings
