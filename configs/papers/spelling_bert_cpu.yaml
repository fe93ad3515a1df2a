# Reduced: one fold of ten, and at most 4 epochs. The BERT-base-cased subword row of Hiraoka and
# Okazaki (2024), Table 2, with the whole vocabulary and the paper's probe. For its length columns, run
# length_bert with protocol=paper.
protocol: paper
scores: []
data: {run_folds: 1}
backbone: {name: google-bert/bert-base-cased}
trainer: {max_epochs: 4}
grid:
  task: [substring, character]
