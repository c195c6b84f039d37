"""A model that loads on first use, and whose fingerprint is available without its weights in memory."""

import importlib.metadata
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import asr_ft
from asr_ft.data.fingerprints import Json, hash_json
from asr_ft.files import hash_file
from asr_ft.inference.adapter_manager import AdapterManager, select_inference_placement
from asr_ft.models.checkpoint import METADATA_PATTERNS
from asr_ft.models.model_source import ModelSource

# The fingerprint covers what these fields of ModelConfig resolve to. It includes all other fields, even future ones.
RESOLVED_SETTINGS = ("family", "path", "revision", "tokenizer", "precision")
# The libraries that decode the audio and run the models.
LIBRARY_NAMES = ("av", "bitsandbytes", "silero-vad", "soxr", "torch", "transformers", "voxcpm")


class LazyModel[ManagerT: AdapterManager[Any]]:
    """Calls `load(source, device)` on the first access to `manager`."""

    def __init__(self, load: Callable[[ModelSource, str], ManagerT], source: ModelSource, device: str) -> None:
        self.source = source
        self._load = load
        self._device = device
        self._manager: ManagerT | None = None

    @property
    def manager(self) -> ManagerT:
        if self._manager is None:
            self._manager = self._load(self.source, self._device)
        return self._manager

    def compute_fingerprint(self) -> str:
        """Hash the weights, tokenizer, settings, placement and code of this model, which must have no adapter."""
        assert self.source.adapter is None
        # The selected placement depends on the free memory, so that of a loaded model takes precedence.
        if self._manager is None:
            placement = select_inference_placement(self.source.spec, self._device)
        else:
            placement = self._manager.model.placement
        placement_fields = {name: str(value) for name, value in vars(placement).items()}
        placement_fields["device"] = placement.device.type
        return hash_json([self._serialized_source, placement_fields, compute_code_fingerprint()])

    @cached_property
    def _serialized_source(self) -> Json:
        spec = self.source.spec
        directory = spec.find_tokenizer_directory()
        tokenizer_paths = [path for pattern in METADATA_PATTERNS for path in directory.glob(pattern) if path.is_file()]
        return {
            "weights": spec.files.compute_fingerprint(),
            "tokenizer": {path.name: hash_file(path) for path in tokenizer_paths},
            "settings": {
                key: value for key, value in asdict(spec.model_config).items() if key not in RESOLVED_SETTINGS
            },
        }


@cache
def compute_code_fingerprint() -> str:
    """Hash this package's source files and the versions of LIBRARY_NAMES.

    The package version would not do, because it is the same for all commits between two releases.
    """
    source_hashes = [hash_file(path) for path in sorted(Path(asr_ft.__file__).parent.rglob("*.py"))]
    return hash_json([source_hashes, list(map(_find_library_version, LIBRARY_NAMES))])


def _find_library_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
