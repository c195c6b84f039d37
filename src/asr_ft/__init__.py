"""Fast LoRA fine-tuning of speech models."""

import importlib
from typing import TYPE_CHECKING, Any

from asr_ft.config.schema import Decoding
from asr_ft.data.recording import Recording, Segment
from asr_ft.errors import UserError

if TYPE_CHECKING:
    from asr_ft.inference.synthesizer import Synthesizer
    from asr_ft.inference.transcriber import Transcriber

__all__ = ["Decoding", "Recording", "Segment", "Synthesizer", "Transcriber", "UserError"]

# These classes are imported on first use, because importing torch would delay `asr-ft --help` by seconds.
_LAZY_MODULES = {"Synthesizer": "asr_ft.inference.synthesizer", "Transcriber": "asr_ft.inference.transcriber"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
