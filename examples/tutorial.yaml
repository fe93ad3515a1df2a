task: label # a label for each row
data:
  train: sample/subjects.csv
  group_column: noun # all rows about one noun stay in one split
backbone:
  name: distilbert/distilgpt2
  pooling: last # read the last token, which has seen the whole text
probe:
  solver: exact # logistic regression, with its penalty chosen on dev
grid:
  backbone.layer: all # where is it?
controls: [random] # did pretraining put it there?
scores: [online] # how easily is it read?
interventions: [steer] # does the model use it?
steer:
  answers: { singular: " is", plural: " are" }
  strengths: [0.5, 1, 2]
