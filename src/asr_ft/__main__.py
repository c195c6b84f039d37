"""The entry point of `python -m asr_ft`."""

from asr_ft.cli import main

raise SystemExit(main())
