# @package _global_
# Full fine-tuning without an adapter. Updating the base weights needs a lower learning rate.
lora:
  enabled: false

trainer:
  learning_rate: 2.0e-5
