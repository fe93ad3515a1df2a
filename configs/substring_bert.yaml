# Whether one subword lies inside another (Hiraoka and Okazaki 2024, section 5).
# The probe is the paper's: two hidden layers of 2,096. Add data.run_folds=1 for one fold of ten.
task: substring
backbone:
  name: google-bert/bert-base-cased
trainer:
  max_epochs: 2 # an epoch is 700,000 pairs, which show each subword about 60 times
