# @package _global_
# python train.py recipes=whisper_meetings data.dir=./meetings
# A low-rank adapter that leaves the encoder's queries and keys frozen. The best checkpoint is selected by the WER
# in noise and the hallucination rate on non-speech.
defaults:
  - override /model: whisper
  - override /lora: attention

lora:
  r: 4  # lora.alpha defaults to twice the rank: 8.
  parts:
    encoder: {target_modules: [v_proj]}

data:
  augment: {snr_db: [5, 30], non_speech: 0.1}
  eval_augment: {snr_db: [5, 20], non_speech: 0.5}

trainer:
  learning_rate: 1.0e-3
  num_train_epochs: 10
  metric_for_best_model: wer+0.3*silence

eval:
  patience: 3
