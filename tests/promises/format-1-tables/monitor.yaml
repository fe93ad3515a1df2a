wandb: {mode: disabled}
task: label
scores: []
headline: auto
text_only: true
data: {train: chats.jsonl, text_column: messages, tokens: user, positive_class: positive, false_positive_rate: 0.2}
backbone: {name: model, layer: 1}
probe: {kind: attention}
trainer: {max_epochs: 6, lr: 0.02, min_steps: 10}
output: monitor
