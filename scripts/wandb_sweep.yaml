# Set data.dir below. Then, from the repository root: wandb sweep scripts/wandb_sweep.yaml
program: train.py
method: bayes
metric: {name: tuned/headline, goal: minimize}
parameters:
  lora.r: {values: [4, 8, 16, 32]}
  lora.alpha: {values: [8, 16, 32, 64]}
  trainer.learning_rate: {distribution: log_uniform_values, min: 1.0e-4, max: 3.0e-3}
command:
  - ${interpreter}
  - ${program}
  - recipes=whisper_dialect
  - data.dir=./dialect
  - trainer.report_to=wandb
  - ${args_no_hyphens}
