# @package _global_
# python train.py recipes=whisper_dialect model.language=zh data.dir=./dialect
defaults:
  - override /model: whisper
  - override /lora: attention

lora:
  r: 32  # lora.alpha defaults to twice the rank: 64.

trainer:
  learning_rate: 1.0e-3
  lr_scheduler_type: cosine
