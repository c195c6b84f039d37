"""The interface between the transcription pipeline and a family's long-form logic."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Protocol

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import Decoding
from asr_ft.data.recording import GenerationDetails, Recording, Segment
from asr_ft.generation.request import GenerationRequest, ModelRunner

if TYPE_CHECKING:
    from asr_ft.models.asr import AnyASRModel


class ASRRunner(ModelRunner[Any], Protocol):
    @property
    def model(self) -> AnyASRModel: ...


@dataclass(frozen=True)
class TaskInput:
    """One chunk of audio, which lasts at most `ASRSpec.max_chunk_s`. All times are relative to `samples`."""

    recording: Recording
    """The context, the language and the duration. Its segments have no text, and mark high-confidence speech."""
    samples: Samples
    """Empty if the chunk has no speech."""
    decoding: Decoding
    draft_segments: Sequence[Segment] = ()
    """The transcript of the draft model."""


class TranscriptionTask[RequestT: GenerationRequest](ABC):
    """A state machine that transcribes one chunk with consecutive requests. A retry is another request."""

    cursor_s = 0.0
    """The time up to which the chunk is transcribed."""

    @abstractmethod
    def build_next_request(self) -> RequestT | None:
        """Return the request that follows the previous one, or None if the chunk is transcribed."""

    @abstractmethod
    def consume_output(self, request: RequestT) -> list[Segment]:
        """Return the segments that the new tokens of `request` make final. This may call `request.stop`."""

    @abstractmethod
    def build_result(self) -> Recording:
        """Return the transcript so far, which consists of the segments that `consume_output` has returned."""

    def get_language(self) -> str | None:
        """Return the language as soon as the model has detected it."""
        return None

    def shorten_requests(self) -> bool:
        """Return whether the next request needs less memory than the current one, which ran out of it."""
        return False


def describe_tokens(request: GenerationRequest, span: slice, no_speech_prob: float = 0.0) -> GenerationDetails:
    """Return the details of the segment that consists of the nonempty `span` of the output of `request`."""
    output = request.output
    mean_log_prob = fmean(output.token_log_probs[span])
    return GenerationDetails(tuple(output.tokens[span]), mean_log_prob, request.decoding.temperature, no_speech_prob)
