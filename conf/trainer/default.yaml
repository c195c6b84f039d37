# Any field of transformers.TrainingArguments may be set here or as trainer.NAME=VALUE.
num_train_epochs: 3
warmup_steps: 0.1
logging_steps: 10
save_steps: 200
save_total_limit: 2
