# @package _global_
model:
  family: voxcpm
  path: openbmb/VoxCPM2

lora:
  r: 32
  enable_lm: true
  enable_dit: true
  enable_proj: false
  target_modules: [q_proj, k_proj, v_proj, o_proj]
  parts:
    lm: {}
    dit: {}
    proj: {target_modules: all-linear}

loss:
  diff: 1.0
  stop: 1.0

data:
  max_batch_tokens: 8192
  # The final evaluation synthesizes the held-out set twice: with the base model and with the tuned model.
  max_holdout_s: 120
  use_customized_context: false
  augment: {non_speech: 0}

eval:
  # About as many sentences as data.max_holdout_s holds.
  batch_size: 32

trainer:
  learning_rate: 1.0e-4
  lr_scheduler_type: cosine
  weight_decay: 0.01
  per_device_train_batch_size: 16
