# Reduced: dibs.yaml on all of EWT, with stand-ins. BERT takes XLNet's place, and small LSTMs that
# of the published ones. docs/papers.md has the command that pretrains them.
protocol: paper
data: {name: en_ewt}
controls: [random]
grid: # Without an init_seed of its own, each LSTM would have the same twin.
  task: [upos, distance]
  backbone:
    - {name: distilbert/distilgpt2}
    - {name: google-bert/bert-base-cased}
    - {kind: lstm, name: models/wikitext-lstm-0, init_seed: 0}
    - {kind: lstm, name: models/wikitext-lstm-1, init_seed: 1}
    - {kind: lstm, name: models/wikitext-lstm-2, init_seed: 2}
