# Reduced: one fold of ten. The two character columns of BERT-base-cased's subwords in Hiraoka and
# Okazaki (2024), Table 2. The paper has no dev set, so nothing stops early and the last weights count.
task: character
protocol: paper
scores: [epochs]
data: {run_folds: 1}
backbone: {name: google-bert/bert-base-cased}
probe: {solver: adam_fixed}
trainer: {max_epochs: 16}
