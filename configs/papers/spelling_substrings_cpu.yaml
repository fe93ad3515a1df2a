# Reduced: one fold of ten, 12 epochs, and a test on all positives and a weighted sample of the
# negatives. The substring column of BERT-base-cased's subwords in Hiraoka and Okazaki (2024), Table 2.
task: substring
protocol: paper
scores: [epochs]
data: {run_folds: 1, max_test_pairs: 300000}
backbone: {name: google-bert/bert-base-cased}
probe: {solver: adam_fixed}
trainer: {max_epochs: 12}
