# A word's length from static vectors. The name may also be a word2vec, GloVe or fastText file.
task: length
backbone:
  kind: static
  name: glove-wiki-gigaword-300
