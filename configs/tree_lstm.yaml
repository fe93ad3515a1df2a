# Dependency trees from the LSTM of Gulordava et al. (2018), as in the DIBS report.
# Fetch the model once with `lightprobe convert gulordava`, or name a folder of your own.
task: distance # or depth
data:
  name: en_ewt
backbone:
  kind: lstm
  name: gulordava
