# A rolling probe over the tokens of your own texts or chats, at one layer:
#   lightprobe train --config monitor data.train=FILE data.positive_class=CLASS \
#     data.background=FILE backbone.name=MODEL backbone.layer=N
# docs/chats.md has the rest.
task: label
data:
  require_positive_class: true # a monitor has to know which class to flag
probe:
  kind: rolling
  # A small table is otherwise learned by heart, and long texts then set the probe off.
  weight_decay: 0.1
  dropout: 0.5
scores: []
headline: auto # AUROC for two classes, and R2 for quantities
text_only: true # what words and characters alone give
