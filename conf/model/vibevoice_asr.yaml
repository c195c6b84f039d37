# @package _global_
model:
  family: vibevoice_asr
  path: microsoft/VibeVoice-ASR-HF

lora:
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
  parts:
    language_model: {}
    projector: {target_modules: []}

data:
  # About 11 minutes of audio with its transcript.
  max_batch_tokens: 8192

trainer:
  learning_rate: 1.0e-4
  per_device_train_batch_size: 32
