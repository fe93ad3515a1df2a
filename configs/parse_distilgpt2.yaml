# Directed, labelled dependency trees from DistilGPT2 on the English Web Treebank, as in DepProbe.
task: parse
data:
  name: en_ewt
backbone:
  name: distilbert/distilgpt2
  layer: 3 # the middle of its six blocks
scores: [] # dibs, online and curve work too; the last two take 11 fits
