"""Run `asr-ft transcribe`."""

import sys

from asr_ft.cli import main

if __name__ == "__main__":
    sys.exit(main(["transcribe", *sys.argv[1:]]))
