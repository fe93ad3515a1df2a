# Hiraoka and Okazaki (2024), Table 2, word level, in English.
protocol: paper
scores: []
data: {level: word}
grid:
  task: [length, substring, character]
  backbone:
    - {name: google-bert/bert-base-uncased}
    - {name: google-bert/bert-base-cased}
    - {name: google-t5/t5-base}
    - {name: meta-llama/Llama-2-7b-hf, start_token: true}
    - {name: meta-llama/Llama-2-7b-chat-hf, start_token: true}
    - {name: google/canine-c}
workers: auto
