# Whether a subword contains each letter (Kaushal and Mahowald 2022).
task: presence
backbone:
  name: google-bert/bert-base-cased
