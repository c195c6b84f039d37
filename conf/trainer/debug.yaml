# A smoke test of four training steps.
defaults: [default, _self_]

max_steps: 4
logging_steps: 1
