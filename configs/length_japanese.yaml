# The length of Japanese words, from a sample of the Sudachi dictionary's shortest units.
# The paper's own model is backbone.name=rinna/japanese-gpt2-medium.
task: length
data:
  level: word
  name: sudachi
  limit: 50000 # of 643,959
backbone:
  name: google-bert/bert-base-multilingual-cased
