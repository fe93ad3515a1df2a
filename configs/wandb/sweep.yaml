# A W&B sweep over layers and the probe's capacity. From the project's folder:
#   wandb sweep configs/wandb/sweep.yaml
#   CUDA_VISIBLE_DEVICES=0 wandb agent ENTITY/PROJECT/SWEEP_ID    (once for each GPU)
program: train.py
project: lightprobe
method: grid
metric:
  name: dev_loss # never a test score
  goal: minimize
parameters:
  backbone.layer:
    values: [0, 1, 2, 3, 4, 5, 6]
  probe.weight_decay:
    values: [0.0, 0.001, 0.1]
  probe.bottleneck:
    values: [null, 4]
  controls:
    value: [word_type]
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config
  - configs/pos_distilgpt2.yaml
  - ${args}
