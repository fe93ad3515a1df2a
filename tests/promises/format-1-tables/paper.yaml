wandb: {mode: disabled}
task: label
scores: []
headline: auto
text_only: true
protocol: paper
data: {train: reviews.csv}
backbone: {name: model}
trainer: {max_epochs: 3}
grid: {backbone.layer: [1, 2]}
output: paper
