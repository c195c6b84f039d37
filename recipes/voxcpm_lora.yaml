# @package _global_
# python train.py recipes=voxcpm_lora data.dir=./voice
# For minutes of audio from one speaker. A small corpus needs many epochs, and early stopping selects the checkpoint
# with the lowest held-out loss.
defaults:
  - override /model: voxcpm

eval:
  patience: 5

trainer:
  num_train_epochs: 30
