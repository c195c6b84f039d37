"""Run `asr-ft export`, which merges a LoRA adapter into its base model."""

import sys

from asr_ft.cli import main

if __name__ == "__main__":
    sys.exit(main(["export", *sys.argv[1:]]))
