# Hiraoka and Okazaki (2024), Table 2, word level, in Japanese.
protocol: paper
scores: []
data: {level: word, name: sudachi}
grid:
  task: [length, substring, character]
  backbone:
    - {name: rinna/japanese-gpt2-medium}
    - {name: tokyotech-llm/Swallow-7b-hf, start_token: true}
    - {name: tokyotech-llm/Swallow-7b-instruct-hf, start_token: true}
workers: auto
