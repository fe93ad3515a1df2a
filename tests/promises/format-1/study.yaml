data: {train: sentences.conllu}
backbone: {kind: lstm, name: lstm}
trainer: {max_epochs: 5, lr: 0.05, min_steps: 5}
controls: [random]
grid: {backbone.layer: all}
output: study
wandb: {mode: disabled}
