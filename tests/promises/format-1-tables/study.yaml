wandb: {mode: disabled}
task: label
scores: []
headline: auto
text_only: true
data: {train: reviews.csv, transfer: [other.csv], cross_validate: true, folds: 3}
backbone: {name: model}
probe: {solver: exact}
grid: {backbone.layer: all}
output: study
