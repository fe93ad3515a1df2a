wandb: {mode: disabled}
task: label
scores: []
headline: auto
text_only: true
data: {train: chats.jsonl, text_column: messages}
backbone: {name: model, layer: 1}
probe: {solver: exact}
output: chat
