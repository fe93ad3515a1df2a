# What does steering do to a model's words? Find sentiment in reviews, and push replies either way.
# docs/interventions.md says how to read the result.
task: label
data:
  train: sample/reviews.csv # bundled and model-labelled, unless you have a file of this name
  group_column: subject
  chat: true # the reviews and the prompts are each the user's turn
backbone:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  layer: 16
probe:
  solver: means
scores: []
interventions: [steer]
steer:
  prompts: sample/opinions.txt
  strengths: [2]
