# Hiraoka and Okazaki (2024), Table 2, subword level.
# The authors' word2vec and fastText are not published: make your own with `lightprobe pretrain`.
protocol: paper
scores: []
grid:
  task: [length, substring, character]
  backbone:
    - {kind: static, name: models/word2vec.bin}
    - {kind: static, name: models/fasttext.bin}
    - {kind: static, name: glove-wiki-gigaword-300}
    - {name: google-bert/bert-base-uncased}
    - {name: google-bert/bert-base-cased}
    - {name: google-t5/t5-base}
    - {name: meta-llama/Llama-2-7b-hf}
    - {name: meta-llama/Llama-2-7b-chat-hf}
    - {name: rinna/japanese-gpt2-medium}
    - {name: tokyotech-llm/Swallow-7b-hf}
    - {name: tokyotech-llm/Swallow-7b-instruct-hf}
workers: auto
