"""Run `asr-ft train`. torchrun needs a script as its entry point."""

import sys

from asr_ft.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
