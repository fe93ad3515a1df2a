# Ask BERT for the length of the 1,000 commonest words (Hiraoka and Okazaki 2024, section 7).
task: length_prompt
prompt: "The number of characters in {word} is {answer}." # the mask takes the place of {answer}
backbone:
  name: google-bert/bert-base-cased
