# Part-of-speech tags from XLNet on the English Web Treebank, with a linear probe.
task: upos # or xpos, deprel
data:
  name: en_ewt
backbone:
  name: xlnet/xlnet-base-cased
  layer: -1 # the top; 0 is the embeddings
