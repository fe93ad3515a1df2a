# Ask a chat model for the length of the 1,000 commonest words.
task: length_prompt
# What precedes {answer} is the user's turn, and the number must begin the reply.
prompt: "How many characters are in the word \"{word}\"? Reply with the number only. {answer}"
backbone:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
