# Every key and its default is listed in docs/configuration.md. Later entries override earlier ones.
defaults:
  - schema
  - trainer: default
  - model: vibevoice_asr
  - lora: null
  - data: null
  - sweep: null
  - _self_
  - recipes@_global_: null
