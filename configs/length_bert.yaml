# A subword's length from BERT's input embeddings (Hiraoka and Okazaki 2024, section 4).
# The probe is the paper's: two hidden layers of 2,096. Add data.run_folds=1 for one fold of ten.
task: length
backbone:
  name: google-bert/bert-base-cased
