# Reduced: spelling_words.yaml on 10,000 words, one fold and a probe of width 256, with smaller models.
# Substring probes train on 20,000 pairs.
protocol: paper
scores: []
data: {level: word, limit: 10000, run_folds: 1, max_train_pairs: 20000}
probe: {hidden: 256}
grid:
  task: [length, substring, character]
  backbone:
    - {name: google-bert/bert-base-uncased}
    - {name: google-bert/bert-base-cased}
    - {name: google-t5/t5-small}
    - {name: HuggingFaceTB/SmolLM2-135M-Instruct}
    - {name: google/canine-c}
