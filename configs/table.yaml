# Your own labelled texts, from every layer of a model:
#   lightprobe train --config table data.train=FILE backbone.name=MODEL
# With backbone.layer=N it is a single run. docs/tables.md has the rest.
task: label
probe:
  solver: auto # exact, unless a score or key needs Adam
scores: []
headline: auto # AUROC for two classes, and R2 for quantities
text_only: true # what words and characters alone give
grid:
  backbone.layer: all
