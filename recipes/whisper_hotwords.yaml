# @package _global_
# python train.py recipes=whisper_hotwords data.dir=./calls
# For about an hour of short clips. Word splicing, noise, speed perturbation, frequency warping and SpecAugment keep
# the training samples difficult, so that the model continues to depend on the hotword list. Lists that often omit
# the reference term reduce false alarms. The encoder has a larger alpha than the decoder, which would otherwise
# memorize the training sentences.
defaults:
  - override /model: whisper

model:
  splice: 0.7
  spectrum_bend: 0.04
  time_mask: 0.09
  frequency_mask: 0.175
  token_mask: 0.1

lora:
  r: 32
  final_scale: 0.75
  parts:
    encoder: {alpha: 128}
    decoder: {alpha: 32, target_modules: [q_proj, k_proj, v_proj, out_proj]}
    cross_attention: {alpha: 48}

data:
  hotwords: {no_list: 0.1, only_distractors: 0.15, drop: 0.15}
  augment: {speed: [0.85, 1.2], snr_db: [0, 25]}
  augment_copies: 12

trainer:
  num_train_epochs: 15
