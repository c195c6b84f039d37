# @package _global_
# python train.py recipes=demo
defaults:
  - override /model: whisper
  - override /data: toy

model:
  path: openai/whisper-tiny
  language: en

trainer:
  num_train_epochs: 6
  per_device_train_batch_size: 4
