# Reduced: spelling_prompts.yaml with a small chat model as a stand-in for LLaMA 2.
task: length_prompt
grid:
  backbone:
    - {name: google-bert/bert-base-uncased}
    - {name: google-bert/bert-base-cased}
    - {name: HuggingFaceTB/SmolLM2-135M-Instruct}
