# An attention probe over the tokens of your own texts or chats, at one layer:
#   lightprobe train --config monitor data.train=FILE backbone.name=MODEL backbone.layer=N
# docs/chats.md has the rest.
task: label
probe:
  kind: attention
scores: []
headline: auto # AUROC for two classes, and R2 for quantities
text_only: true # what words and characters alone give
