# @package _global_
# python train.py recipes=vibevoice_24gb data.dir=./meetings
# QLoRA with 4-bit weights on a 24 GB GPU. It needs bitsandbytes, which the gpu extra installs.
defaults:
  - override /model: vibevoice_asr

model:
  quantization: 4bit

memory:
  limit_gb: 22

eval:
  batch_size: 4
