# The DIBS report: tags and trees from the top layer of five models and of their random twins.
# docs/lstm.md says how to fetch the LSTMs. Give the folders of the two by Jumelet et al. these names.
protocol: paper
data: {name: en_ewt}
controls: [random]
grid: # Without an init_seed of its own, each LSTM would have the same twin.
  task: [upos, distance]
  backbone:
    - {name: distilbert/distilgpt2}
    - {name: xlnet/xlnet-base-cased}
    - {kind: lstm, name: gulordava}
    - {kind: lstm, name: models/jumelet-1, init_seed: 1}
    - {kind: lstm, name: models/jumelet-2, init_seed: 2}
workers: auto
