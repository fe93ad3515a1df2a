# The DIBS report's experiment in miniature: part-of-speech tags from a small LSTM, beside the same
# network with random weights. It needs no network and no account.
# The LSTM is pretrained on first use, and is too small to beat a look-up of each word's usual tag.
# For a real experiment, see pos_distilgpt2.yaml.
task: upos
data:
  name: sample # 416 model-labelled sentences that come with lightprobe
backbone:
  kind: lstm
  name: demo
controls: [random]
trainer:
  dibs_every_step: true # the test loss after every step, and not only at the 11 points of DIBS
