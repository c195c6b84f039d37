# @package _global_
model:
  family: whisper
  path: openai/whisper-small

lora:
  r: 32
  target_modules: all-linear
  parts:
    encoder: {}
    decoder: {}
    cross_attention: {}

trainer:
  learning_rate: 5.0e-4
  per_device_train_batch_size: 8
