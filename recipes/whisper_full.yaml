# @package _global_
# python train.py recipes=whisper_full data.dir=./dialect
defaults:
  - override /model: whisper
  - override /lora: none
