# Hiraoka and Okazaki (2024), Table 3. `prompt` is ours: scores move a lot with its wording.
task: length_prompt
grid:
  backbone:
    - {name: google-bert/bert-base-uncased}
    - {name: google-bert/bert-base-cased}
    - {name: meta-llama/Llama-2-7b-hf}
    - {name: meta-llama/Llama-2-7b-chat-hf}
