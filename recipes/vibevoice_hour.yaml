# @package _global_
# python train.py recipes=vibevoice_hour data.dir=./meetings
# Unsegmented meetings of up to an hour, in 40 GB of GPU memory. One meeting is one step, so steps are few and
# expensive, and checkpoints are frequent.
defaults:
  - override /model: vibevoice_asr

model:
  quantization: none

trainer:
  per_device_train_batch_size: 1
  logging_steps: 1
  save_steps: 10

eval:
  batch_size: 1
