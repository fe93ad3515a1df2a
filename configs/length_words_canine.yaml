# A word's length from CANINE, which reads characters. Each word of the Wiktionary list is encoded
# alone, and its vector is the top layer's output at the summary position.
task: length # or character, substring, presence
data:
  level: word
backbone:
  name: google/canine-c
