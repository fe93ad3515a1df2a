# Reduced: dibs.yaml on all of EWT, with stand-ins. BERT takes XLNet's place, and small LSTMs that
# of the published ones. docs/papers.md has the command that pretrains them.
protocol: paper
data: {name: en_ewt}
controls: [random]
grid:
  task: [upos, distance]
  backbone:
    - {name: distilbert/distilgpt2}
    - {name: google-bert/bert-base-cased}
    - {kind: lstm, name: models/wikitext-lstm-0}
    - {kind: lstm, name: models/wikitext-lstm-1}
    - {kind: lstm, name: models/wikitext-lstm-2}
