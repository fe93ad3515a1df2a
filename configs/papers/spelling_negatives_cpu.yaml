# Reduced: a probe of width 256 on 100,000 pairs of one fold, which can train until it has learned
# them by heart. Do longer training or other negatives make a substring probe accept fewer false pairs?
task: substring
protocol: paper
scores: [epochs]
data: {run_folds: 1, max_train_pairs: 100000, max_test_pairs: 50000}
backbone: {name: google-bert/bert-base-cased}
probe: {solver: adam_fixed, hidden: 256}
trainer: {max_epochs: 24}
grid:
  data.negatives: [random, length_matched]
