"""Tokenize VoxCPM training samples, and pack them into one sequence without padding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from asr_ft.data.recording import Recording
from asr_ft.models.batch import Batch, TrainingSample, find_label_indices

AUDIO_START_ID = 101
VOICE_PROMPT_START_ID = 103
VOICE_PROMPT_END_ID = 104
# Marks the positions whose input is an audio patch instead of a token.
_AUDIO_PLACEHOLDER_ID = -1
_SENTENCEPIECE_SPACE = "▁"


@dataclass(frozen=True, kw_only=True)
class VoxCPMBatch(Batch):
    """A packed sequence. `labels` has one entry per target patch: 1 for the last of a sample, and 0 otherwise."""

    input_ids: Tensor
    position_ids: Tensor
    padded_indices: Tensor
    """The flat index of each position in a padded batch of shape [sample_count, max(sequence_lengths)]."""
    audio_indices: Tensor
    """The positions whose inputs are `input_patches`."""
    input_patches: Tensor
    target_indices: Tensor
    """The positions whose hidden states predict `target_patches`."""
    target_patches: Tensor
    noise_seed: int
    """The seed of the noise and the timesteps of the flow matching loss."""


@dataclass(frozen=True)
class VoxCPMCollator:
    """Each sample becomes `[103, voice prompt, 104,] text, 101, audio`. Its last patch is a target and not an input."""

    tokenizer: PreTrainedTokenizerFast
    multi_character_tokens: set[str]
    """The tokens that consist of several Chinese characters."""
    patches_per_s: float

    def encode_text(self, text: str) -> list[int]:
        """Return the token IDs of `text`, with one token per Chinese character.

        The upstream tokenizer wrapper does the same, but cannot be pickled for a data loader worker.
        """
        tokens: list[str] = []
        for token in self.tokenizer.tokenize(text):
            characters = token.replace(_SENTENCEPIECE_SPACE, "")
            if characters in self.multi_character_tokens:
                tokens.extend(characters)
            else:
                tokens.append(token)
        return self.tokenizer.convert_tokens_to_ids(tokens)

    def get_sequence_length(self, window: Recording) -> int:
        sequence_length = len(self.encode_text(window.text)) + self._count_patches(window)
        if window.voice_prompt:
            # The prompt is enclosed by a start token and an end token.
            sequence_length += self._count_patches(window.voice_prompt) + 2
        return sequence_length

    def _count_patches(self, recording: Recording) -> int:
        return math.ceil(round(recording.known_duration_s * self.patches_per_s, 6))

    def can_fit_context(self, window: Recording) -> bool:
        return True

    def __call__(self, samples: Sequence[TrainingSample]) -> VoxCPMBatch:
        token_ids: list[int] = []
        input_patches: list[Tensor] = []
        target_indices: list[int] = []
        stop_labels: list[int] = []
        sequence_lengths: list[int] = []
        for sample in samples:
            start_index = len(token_ids)
            if sample.voice_prompt_features:
                prompt_patches = sample.voice_prompt_features["patches"]
                token_ids += [VOICE_PROMPT_START_ID, *_create_placeholders(prompt_patches), VOICE_PROMPT_END_ID]
                input_patches.append(prompt_patches)
            patches = sample.features["patches"]
            token_ids += [*self.encode_text(sample.window.text), AUDIO_START_ID, *_create_placeholders(patches[:-1])]
            input_patches.append(patches[:-1])
            target_indices += range(len(token_ids) - len(patches), len(token_ids))
            stop_labels += [0] * (len(patches) - 1) + [1]
            sequence_lengths.append(len(token_ids) - start_index)

        input_ids = torch.tensor(token_ids)
        labels = torch.tensor(stop_labels)
        position_ids = [torch.arange(length) for length in sequence_lengths]
        max_length = max(sequence_lengths)
        return VoxCPMBatch(
            labels=labels,
            label_indices=find_label_indices(labels),
            sequence_lengths=tuple(sequence_lengths),
            input_ids=input_ids.clamp(min=0),
            position_ids=torch.cat(position_ids),
            padded_indices=torch.cat(
                [positions + sample_index * max_length for sample_index, positions in enumerate(position_ids)]
            ),
            audio_indices=(input_ids == _AUDIO_PLACEHOLDER_ID).nonzero().flatten(),
            input_patches=torch.cat(input_patches),
            target_indices=torch.tensor(target_indices),
            target_patches=torch.cat([sample.features["patches"] for sample in samples]),
            noise_seed=int(samples[0].rng.integers(1 << 62)),
        )


def _create_placeholders(patches: Tensor) -> list[int]:
    return [_AUDIO_PLACEHOLDER_ID] * len(patches)
