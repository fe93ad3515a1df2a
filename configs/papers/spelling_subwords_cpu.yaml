# Reduced: spelling_subwords.yaml on 10,000 tokens, one fold and a probe of width 256, with smaller
# models. docs/papers.md says where the three files of vectors come from.
# Substring probes train on 20,000 pairs.
protocol: paper
scores: []
data: {limit: 10000, run_folds: 1, max_train_pairs: 20000}
probe: {hidden: 256}
grid:
  task: [length, substring, character]
  backbone:
    - {kind: static, name: models/word2vec.bin}
    - {kind: static, name: models/fasttext.bin}
    - {kind: static, name: models/glove.txt.gz}
    - {name: google-bert/bert-base-uncased}
    - {name: google-bert/bert-base-cased}
    - {name: google-t5/t5-small}
    - {name: HuggingFaceTB/SmolLM2-135M-Instruct}
