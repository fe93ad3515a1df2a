# Reduced: spelling_japanese.yaml on 10,000 words, one fold and a probe of width 256, with
# multilingual BERT as a stand-in.
# Substring probes train on 20,000 pairs, and no probe for more than 10 epochs.
protocol: paper
scores: []
data: {level: word, name: sudachi, limit: 10000, run_folds: 1, max_train_pairs: 20000}
backbone: {name: google-bert/bert-base-multilingual-cased}
probe: {hidden: 256}
trainer: {max_epochs: 10}
grid:
  task: [length, substring, character]
