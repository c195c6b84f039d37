# @package _global_
# IA3 learns one scale for each key, value and hidden unit. Its few parameters need a high learning rate.
lora:
  method: ia3
  target_modules: [k_proj, v_proj, mlp-output]

trainer:
  learning_rate: 1.0e-2
