"""Whisper's training batches: encoder inputs, decoder inputs and label masking."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from asr_ft.data.recording import Recording
from asr_ft.kernels.cross_entropy import IGNORE_INDEX
from asr_ft.models.batch import Batch, TrainingSample, find_label_indices
from asr_ft.models.whisper.features import FRAMES_PER_S, find_active_span_s
from asr_ft.models.whisper.padding_subsampling import (
    FRAMES_PER_POSITION,
    MAX_SOURCE_POSITIONS,
    PaddingSubsampler,
    build_encoder_inputs,
)
from asr_ft.models.whisper.prompt import WhisperPromptBuilder
from asr_ft.models.whisper.spec_augment import SpecAugment
from asr_ft.models.whisper.word_splicing import SplicedSample

# Whisper is used both with and without timestamps, and a mode that fine-tuning omits degrades.
TIMESTAMP_PROBABILITY = 0.5
# Smaller multiples need more CUDA graphs, and larger multiples need more padding.
STATIC_POSITION_MULTIPLE = 64
STATIC_TOKEN_MULTIPLE = 32


@dataclass(frozen=True, kw_only=True)
class WhisperBatch(Batch):
    """`mel`, `positions` and `key_bias` are the fields of `padding_subsampling.EncoderInputs`."""

    mel: Tensor
    positions: Tensor
    key_bias: Tensor | None
    decoder_input_ids: Tensor


@dataclass(frozen=True)
class WhisperCollator:
    prompt_builder: WhisperPromptBuilder
    subsampler: PaddingSubsampler
    spec_augment: SpecAugment
    max_length_factor: float
    """The factor by which word splicing may lengthen a window."""

    def get_sequence_length(self, window: Recording) -> int:
        return self.subsampler.count_positions(round(window.known_duration_s * self.max_length_factor * FRAMES_PER_S))

    def can_fit_context(self, window: Recording) -> bool:
        target_ids = self.prompt_builder.encode_target(window.segments, timestamps=True)
        return self.prompt_builder.can_fit_context(window.context, len(target_ids))

    def __call__(self, samples: Sequence[TrainingSample]) -> WhisperBatch:
        input_rows, label_rows = zip(*map(self._build_decoder_sequence, samples), strict=True)
        mels = [self._augment_mel(sample) for sample in samples]
        encoder_inputs = build_encoder_inputs(mels, self.subsampler, [sample.rng for sample in samples])
        input_ids = pad_sequence(list(input_rows), batch_first=True, padding_value=self.prompt_builder.eot_id)
        labels = pad_sequence(list(label_rows), batch_first=True, padding_value=IGNORE_INDEX)
        # `get_sequence_length` already accounts for splicing, so it takes the window from before the splice.
        windows = [sample.original_window if isinstance(sample, SplicedSample) else sample.window for sample in samples]
        return WhisperBatch(
            mel=encoder_inputs.mel,
            positions=encoder_inputs.positions,
            key_bias=encoder_inputs.key_bias,
            decoder_input_ids=input_ids,
            labels=labels,
            label_indices=find_label_indices(labels),
            sequence_lengths=tuple(map(self.get_sequence_length, windows)),
        )

    def _augment_mel(self, sample: TrainingSample) -> Tensor:
        mel = sample.features["mel"]
        return self.spec_augment.augment_mel(mel, sample.rng) if sample.is_training else mel

    def _build_decoder_sequence(self, sample: TrainingSample) -> tuple[Tensor, Tensor]:
        """Return the decoder's input IDs for `sample`, and the labels shifted left by one position."""
        prompt_builder = self.prompt_builder
        window = sample.window
        use_timestamps = sample.rng.random() < TIMESTAMP_PROBABILITY
        segments = window.segments
        if use_timestamps and not window.has_timestamps:
            start_s, end_s = find_active_span_s(sample.features["mel"])
            segments = (replace(segments[0], start_s=start_s, end_s=min(end_s, window.known_duration_s)),)
        target_ids = prompt_builder.encode_target(segments, use_timestamps)
        prompt_ids = prompt_builder.encode_prompt(window.context, window.language, use_timestamps, len(target_ids))
        # Label masking: the prompt has no loss. That includes the language token, because a monolingual corpus would
        # otherwise train the model to detect only its language.
        labels = [IGNORE_INDEX] * len(prompt_ids) + target_ids
        if sample.is_training:
            target_ids = self.spec_augment.mask_tokens(
                target_ids, prompt_builder.eot_id, prompt_builder.mask_token_id, sample.rng
            )
        return torch.tensor([*prompt_ids, *target_ids[:-1]]), torch.tensor(labels[1:])


def pad_to_bucket_shape(batch: WhisperBatch, max_token_count: int) -> WhisperBatch:
    """Pad the encoder and decoder inputs of `batch` to multiples of the STATIC_* constants, for CUDA graphs."""
    position_count = batch.positions.shape[1]
    position_padding = 0
    key_bias = batch.key_bias
    if key_bias is not None:
        position_padding = min(-position_count % STATIC_POSITION_MULTIPLE, MAX_SOURCE_POSITIONS - position_count)
        key_bias = F.pad(key_bias, (0, position_padding), value=-torch.inf)
    frame_padding = FRAMES_PER_POSITION * (position_count + position_padding) - batch.mel.shape[2]
    token_count = batch.labels.shape[1]
    token_padding = min(-token_count % STATIC_TOKEN_MULTIPLE, max_token_count - token_count)
    return replace(
        batch,
        mel=F.pad(batch.mel, (0, frame_padding), mode="replicate"),
        positions=F.pad(batch.positions, (0, position_padding)),
        key_bias=key_bias,
        decoder_input_ids=F.pad(batch.decoder_input_ids, (0, token_padding)),
        labels=F.pad(batch.labels, (0, token_padding), value=IGNORE_INDEX),
        label_indices=None,
    )
