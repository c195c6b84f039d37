# @package _global_
# python train.py recipes=vibevoice_lora data.dir=./calls
# The adapter and schedule of Microsoft's recipe. Add data.hotwords.mode=static to use its fixed hotword lists too.
defaults:
  - override /model: vibevoice_asr

lora:
  r: 16
  dropout: 0.05
