"""Forced alignment from Whisper's cross-attention. It splits segments longer than a window, and finds word times."""

import itertools
import math
import unicodedata
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import regex
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.whisper.modeling_whisper import eager_attention_forward

from asr_ft.audio.decode import Samples
from asr_ft.audio.vad import SPEECH_MARGIN_S, Span, SpeechActivity
from asr_ft.data.recording import Segment
from asr_ft.models.whisper.label_length import WINDOW_S
from asr_ft.models.whisper.padding_subsampling import FRAMES_PER_POSITION, FULL_PADDING, PaddingSubsampler
from asr_ft.models.whisper.prompt import POSITIONS_PER_S, add_prefix_space
from asr_ft.models.whisper.window_encoder import WindowEncoder
from asr_ft.runtime.compat import use_attention_implementation
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.terms import tokenize_words

# The range of a split point within a window. Later alignments are unreliable, because the text extends past the audio.
MIN_SPLIT_S = 10.0
MAX_SPLIT_S = 25.0
# A window is aligned with this multiple of the tokens that it would have at a constant speaking rate, plus a margin.
TOKEN_BUDGET_FACTOR = 1.5
TOKEN_BUDGET_MARGIN = 8
# Non-speech of this duration ends a chunk and is skipped, because the alignment would assign text to it.
MIN_SKIPPED_S = 8.0
END_TOLERANCE_S = SPEECH_MARGIN_S + 0.1
SENTENCE_TERMINATORS = ".?!。？！"
BIASED_EAGER_ATTENTION = "whisper_biased_eager"
_TRAILING_PUNCTUATION_PATTERN = regex.compile(r"\p{P}+$")


class AlignedWord(NamedTuple):
    text: str
    """The word with its leading space and its punctuation."""
    end_s: float


@dataclass(frozen=True)
class ForcedAligner:
    window_encoder: WindowEncoder
    subsampler: PaddingSubsampler = FULL_PADDING
    """Replaces the subsampler of `window_encoder`."""

    def align_words(self, text: str, samples: Samples, language: str | None) -> list[AlignedWord]:
        """Return the words of `text` with their end times in `samples`, which last at most one window.

        A pause may be assigned to either adjacent word.
        """
        prompt_builder = self.window_encoder.prompt_builder
        text = add_prefix_space(text)
        (mel,) = self.window_encoder.compute_mels([samples], [0])
        prompt_ids = prompt_builder.encode_prompt((), language, timestamps=False)
        starts_s, _ = self.align_tokens(mel, prompt_ids, prompt_builder.tokenizer.encode(text))
        offsets = [*prompt_builder.tokenizer.get_token_offsets(text), len(text)]
        intraword_offsets = _find_intraword_offsets(text)
        boundary_indices = [
            index for index in _find_break_indices(text, offsets) if offsets[index] not in intraword_offsets
        ]
        words = []
        for start_index, end_index in itertools.pairwise(boundary_indices):
            word = text[offsets[start_index] : offsets[end_index]]
            # Trailing punctuation is aligned from the end of its word into the next word, so its midpoint is used.
            punctuation_offset = offsets[start_index] + len(_TRAILING_PUNCTUATION_PATTERN.sub("", word))
            punctuation_index = bisect_left(offsets, punctuation_offset)
            words.append(AlignedWord(word, float(starts_s[punctuation_index] + starts_s[end_index]) / 2))
        return words

    def align_tokens(
        self, mel: Tensor, prompt_ids: list[int], text_ids: list[int], non_speech: Sequence[Span] = ()
    ) -> tuple[np.ndarray, Tensor]:
        """Return the start times of `text_ids` and the end-of-text token, and the decoder states that predict them.

        The time ranges in `non_speech` have no influence on the alignment.
        """
        scores, hidden_states = self._compute_alignment_scores(mel, prompt_ids, text_ids)
        scores = _standardize_scores(scores[:, : mel.shape[1] // FRAMES_PER_POSITION], axis=0)
        for start_s, end_s in non_speech:
            scores[:, max(round(start_s * POSITIONS_PER_S), 0) : max(round(end_s * POSITIONS_PER_S), 0)] = 0
        # The audio contains all of the text, so this forces the path to end at the last token.
        scores[-1, -1] += abs(scores).sum() + 1
        return compute_monotonic_alignment(scores) / POSITIONS_PER_S, hidden_states

    def split_segment(
        self, segment: Segment, samples: Samples, language: str | None, activity: SpeechActivity | None = None
    ) -> list[Segment]:
        """Split the timestamped `segment` into chunks of at most 30 s, which together contain all of its text."""
        assert segment.start_s is not None and segment.end_s is not None
        start_s = segment.start_s
        end_s = segment.end_s
        text = add_prefix_space(segment.text)
        gaps = activity.find_non_speech(MIN_SKIPPED_S) if activity else []
        if end_s - start_s > WINDOW_S:
            start_s = _skip_non_speech(start_s, end_s, gaps)
        chunks = []
        while text.strip() and end_s - start_s > WINDOW_S:
            (mel,) = self.window_encoder.compute_mels([samples], [start_s])
            next_gap_s = next((gap_start_s for gap_start_s, _ in gaps if gap_start_s > start_s), math.inf)
            speech_end_s = next_gap_s + SPEECH_MARGIN_S - start_s
            remaining_speech_s = end_s - start_s - float(np.diff(np.clip(gaps, start_s, end_s)).sum())
            text_fraction = WINDOW_S / max(remaining_speech_s, WINDOW_S)
            split_offset, split_s = self._find_split_point(text, mel, text_fraction, language, speech_end_s)
            if split_offset:
                chunk_text = text[:split_offset].strip()
                chunks.append(replace(segment, text=chunk_text, start_s=start_s, end_s=start_s + split_s))
            text = text[split_offset:]
            start_s = _skip_non_speech(start_s + split_s, end_s, gaps)
        if text.strip():
            chunks.append(replace(segment, text=text.strip(), start_s=start_s))
        return chunks

    def _find_split_point(
        self, text: str, mel: Tensor, text_fraction: float, language: str | None, speech_end_s: float
    ) -> tuple[int, float]:
        """Return the character offset in `text` and the time in `mel` at which the next chunk starts.

        In order of preference, that is `speech_end_s`, a sentence boundary or a word boundary. `text_fraction` is the
        expected fraction of `text` in this window.
        """
        prompt_builder = self.window_encoder.prompt_builder
        text_ids = prompt_builder.tokenizer.encode(text)
        offsets = [*prompt_builder.tokenizer.get_token_offsets(text), len(text)]
        prompt_ids = prompt_builder.encode_prompt((), language, timestamps=False)
        token_budget = math.ceil(len(text_ids) * text_fraction * TOKEN_BUDGET_FACTOR) + TOKEN_BUDGET_MARGIN
        token_count = min(len(text_ids), token_budget, prompt_builder.max_length - len(prompt_ids))
        scores, _ = self._compute_alignment_scores(mel, prompt_ids, text_ids[:token_count])
        position_count = round(min(speech_end_s, WINDOW_S) * POSITIONS_PER_S)
        starts_s = compute_monotonic_alignment(scores[:, :position_count]) / POSITIONS_PER_S
        break_indices = _find_break_indices(text, offsets[: token_count + 1])
        if speech_end_s <= MAX_SPLIT_S:
            # The path assigns the pause after the last word to the next token, so that token starts inside the margin.
            later_indices = (index for index in break_indices if starts_s[index] >= speech_end_s - END_TOLERANCE_S)
            return offsets[next(later_indices, break_indices[-1])], speech_end_s
        candidate_indices = [
            index for index in break_indices if index and MIN_SPLIT_S <= starts_s[index] <= MAX_SPLIT_S
        ]
        if candidate_indices:
            best_index = max(candidate_indices, key=lambda index: (_score_break(text[: offsets[index]]), index))
            return offsets[best_index], float(starts_s[best_index])
        # No word starts between MIN_SPLIT_S and MAX_SPLIT_S, so that range is a pause.
        later_indices = (index for index in break_indices if starts_s[index] > MAX_SPLIT_S)
        return offsets[next(later_indices, break_indices[-1])], MAX_SPLIT_S

    def _compute_alignment_scores(
        self, mel: Tensor, prompt_ids: list[int], text_ids: list[int]
    ) -> tuple[np.ndarray, Tensor]:
        """Return the mean standardized attention of the alignment heads, [tokens, positions], and the decoder states.

        Both have one row for the prediction of each of `text_ids`, and one for the token that follows them.
        """
        module = self.window_encoder.module
        encoder_states, key_bias = self.window_encoder.encode_mels([mel], self.subsampler)
        input_ids = torch.tensor([prompt_ids + text_ids], device=module.device)
        AttentionInterface.register(BIASED_EAGER_ATTENTION, _compute_biased_eager_attention)
        AttentionMaskInterface.register(BIASED_EAGER_ATTENTION, eager_mask)
        with use_attention_implementation(module.config, BIASED_EAGER_ATTENTION):
            output = module.model.decoder(
                input_ids,
                encoder_hidden_states=encoder_states,
                key_bias=key_bias,
                output_attentions=True,
                use_cache=False,
            )
        first_row = len(prompt_ids) - 1
        # `read_generation_config` guarantees valid alignment heads.
        heads = module.generation_config.alignment_heads
        weights = torch.stack([output.cross_attentions[layer][0, head, first_row:] for layer, head in heads])
        scores = _standardize_scores(weights.float().cpu().numpy(), axis=1).mean(axis=0)
        return scores, output.last_hidden_state[0, first_row:]


def compute_monotonic_alignment(scores: np.ndarray) -> np.ndarray:
    """Return each token's first position on the monotonic path with the highest sum of `scores`, [tokens, positions].

    The path assigns every position to one token. It may end at any token, since the text may extend past the audio.
    """
    token_count, position_count = scores.shape
    path_scores = np.empty((position_count, token_count))
    best_prefix_scores = np.zeros(token_count)
    for position, position_scores in enumerate(scores.T):
        path_scores[position] = best_prefix_scores + position_scores
        best_prefix_scores = np.maximum.accumulate(path_scores[position])
    token_by_position = np.empty(position_count, int)
    token_index = token_count - 1
    for position in reversed(range(position_count)):
        token_index = int(path_scores[position, : token_index + 1].argmax())
        token_by_position[position] = token_index
    return np.searchsorted(token_by_position, np.arange(token_count))


def _compute_biased_eager_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """Compute eager attention, which returns its weights. In cross-attention, add `key_bias` to the scores."""
    key_bias = kwargs.pop("key_bias")
    if key_bias is not None and not module.is_causal:
        mask = key_bias.to(query.dtype)
    return eager_attention_forward(module, query, key, value, mask, **kwargs)


def _skip_non_speech(start_s: float, end_s: float, gaps: Sequence[Span]) -> float:
    """Return `start_s`, advanced to the next speech if it is inside one of `gaps`.

    If no speech follows before `end_s`, one last window is reserved for any remaining text.
    """
    resume_s = next((gap_end_s for gap_start_s, gap_end_s in gaps if gap_start_s <= start_s < gap_end_s), start_s)
    return max(start_s, resume_s - SPEECH_MARGIN_S if resume_s < end_s else end_s - WINDOW_S)


def _standardize_scores(scores: np.ndarray, axis: int) -> np.ndarray:
    return (scores - scores.mean(axis, keepdims=True)) / (scores.std(axis, keepdims=True) + 1e-9)


def _find_break_indices(text: str, offsets: list[int]) -> list[int]:
    """Return the indices of the tokens before which `text` may be split, given their character `offsets`.

    A character may span several tokens, and only the first of them qualifies.
    """
    return [
        index
        for index, offset in enumerate(offsets)
        if (not index or offset > offsets[index - 1]) and _is_break_allowed(text, offset)
    ]


def _find_intraword_offsets(text: str) -> set[int]:
    """Return the character offsets in `text` that are inside a word, or between a word and its leading space."""
    offsets = {index + 1 for index, character in enumerate(text) if character == " "}
    word_end = 0
    for word in tokenize_words(text):
        word_start = text.index(word, word_end)
        word_end = word_start + len(word)
        offsets.update(range(word_start + 1, word_end))
    return offsets


def _is_break_allowed(text: str, offset: int) -> bool:
    if offset in (0, len(text)) or text[offset].isspace():
        return True
    return bool(UNSPACED_SCRIPT_PATTERN.match(text[offset])) and unicodedata.category(text[offset]).startswith("L")


def _score_break(prefix: str) -> int:
    """Return 2 if `prefix` ends a sentence, 1 if it ends with other punctuation, and otherwise 0."""
    if prefix[-1] in SENTENCE_TERMINATORS:
        return 2
    return 1 if unicodedata.category(prefix[-1]).startswith("P") else 0
