# Reduced: one tagger on one model, with all of EWT. What does each score add to the time of a fit?
# Run it on an idle machine.
protocol: paper
data: {name: en_ewt}
backbone: {name: distilbert/distilgpt2}
grid:
  scores: [[], [dibs], [online]]
