wandb: {mode: disabled}
task: upos
scores: []
data: {train: sentences.conllu}
backbone: {name: model, layer: 1}
trainer: {max_epochs: 3, lr: 0.05, min_steps: 5}
output: tagger
