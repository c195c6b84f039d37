# @package _global_
# python train.py recipes=voxcpm_full data.dir=./voices
# For hours of speech, such as a new language. All weights except those of the VAE are trained.
defaults:
  - override /model: voxcpm
  - override /lora: none

trainer:
  learning_rate: 1.0e-5
