# The synthetic dialogues in the repository root.
dir: toy_dataset/train
eval_dir: toy_dataset/test
