wandb: {mode: disabled}
task: label
scores: []
headline: auto
text_only: true
data: {train: reviews.csv}
backbone: {name: model, layer: 1}
probe: {solver: exact}
interventions: [erase]
output: eraser
