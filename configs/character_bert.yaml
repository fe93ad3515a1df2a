# The first ten and the last ten characters of a subword (Hiraoka and Okazaki 2024, section 6).
# Each position has the paper's probe. Add data.run_folds=1 for one fold of ten.
task: character
backbone:
  name: google-bert/bert-base-cased
