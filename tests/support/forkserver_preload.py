"""The modules that the fork server of forked_cli.py imports once for all processes."""

import importlib

from asr_ft.models.registry import SPEC_CLASS_PATHS, get_spec_class
from asr_ft.runtime.compat import import_bitsandbytes

for module_name in ("meeteval", "pyannote.metrics.diarization", "asr_ft.cli", "asr_ft.training.sweep_ranking"):
    importlib.import_module(module_name)
for family in SPEC_CLASS_PATHS:
    get_spec_class(family)
import_bitsandbytes()
