"""Optional capabilities of a ModelSpec or a LoadedModel, as structural protocols that a family can implement."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from asr_ft.audio.decode import Samples
from asr_ft.data.audio_metadata import AudioMetadata
from asr_ft.data.recording import Recording
from asr_ft.models.batch import Batch, TrainingSample

if TYPE_CHECKING:
    from asr_ft.adapters.adapter import Adapter

type Splicer = Callable[[TrainingSample, Callable[[], TrainingSample]], TrainingSample]
"""Splices words into a sample, from the donor samples that its second argument returns. It has no weights."""


@runtime_checkable
class SupportsLanguageTokens(Protocol):
    """A spec whose prompt includes a language token."""

    def validate_language(self, language: str) -> None:
        """Raise UserError if the model has no token for `language`."""


@runtime_checkable
class SupportsStaticShapes[BatchT: Batch](Protocol):
    """A spec whose training steps are short enough to benefit from CUDA graphs."""

    def pad_to_static_shape(self, batch: BatchT) -> BatchT:
        """Return `batch` padded to one of a few shapes, with `label_indices` set to None."""


@runtime_checkable
class SupportsNativeAdapters(Protocol):
    """A spec whose upstream package defines a non-PEFT adapter format."""

    @staticmethod
    def load_native_adapter(directory: Path) -> Adapter | None:
        """Return the adapter in `directory`, or None if it has none in this format."""

    def save_native_adapter(self, directory: Path, adapter: Adapter) -> None: ...


@runtime_checkable
class SupportsLanguageDetection(Protocol):
    """A loaded model whose spec has SupportsLanguageTokens."""

    @property
    def needs_language_detection(self) -> bool:
        """Whether the model is multilingual and has no configured language."""

    def detect_language(self, samples: Samples) -> str | None:
        """Return the configured language, or else that of `samples`, or None for a monolingual model."""

    def detect_closest_language(self, recordings: Sequence[Recording]) -> str:
        """Return the language with a token that is most probable for `recordings`."""


@runtime_checkable
class SupportsWordSplicing(Protocol):
    """A loaded model that implements `model.splice`."""

    def create_splicer(
        self,
        windows: Sequence[Recording],
        metadata_by_path: Mapping[Path, AudioMetadata],
        cache_directory: Path,
        preparation_version: int,
    ) -> Splicer | None:
        """Return a splicer for the training `windows`, or None if `model.splice` is 0."""


@runtime_checkable
class SupportsUpstreamGenerationCheck(Protocol):
    """A loaded model whose export can fail in upstream generation even if its weights are correct."""

    def check_upstream_generation(self) -> None:
        """Raise UserError if the upstream library cannot generate with the model's files as they are stored."""


def validate_language(spec: object, language: str | None) -> None:
    """Raise UserError if `spec` needs a token for `language` and has none."""
    if language and isinstance(spec, SupportsLanguageTokens):
        spec.validate_language(language)
