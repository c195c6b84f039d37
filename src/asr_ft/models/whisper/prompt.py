"""Whisper's token sequences: encode prompts and targets, and parse generated tokens into segments."""

from collections.abc import Sequence

from transformers import GenerationConfig, PreTrainedTokenizerBase
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from asr_ft.data.recording import Segment
from asr_ft.errors import UserError, format_suggestion
from asr_ft.models.tokenization import PlainTextTokenizer
from asr_ft.models.whisper.label_length import SOT_SEQUENCE_LENGTH, WINDOW_S, count_label_tokens
from asr_ft.text.context import parse_context
from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN
from asr_ft.text.term_lists import SEPARATORS, parse_term_list

# The SOT sequence, <|startofprev|> and <|notimestamps|>.
PROMPT_SPECIAL_TOKEN_COUNT = SOT_SEQUENCE_LENGTH + 2
POSITIONS_PER_S = 50
"""The rate of the encoder positions. The vocabulary has one timestamp token per position."""


class WhisperPromptBuilder:
    """Reads all token IDs from the tokenizer, because the extra language of large-v3 shifts the IDs that follow it."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, generation_config: GenerationConfig, max_length: int
    ) -> None:
        self.tokenizer = PlainTextTokenizer(tokenizer)
        self.max_length = max_length
        self.max_context_tokens = max_length // 2 - 1
        vocabulary = tokenizer.get_vocab()
        self.sot_id = vocabulary["<|startoftranscript|>"]
        self.eot_id = vocabulary["<|endoftext|>"]
        self.sot_prev_id = vocabulary["<|startofprev|>"]
        self.transcribe_id = vocabulary["<|transcribe|>"]
        self.no_timestamps_id = vocabulary["<|notimestamps|>"]
        self.mask_token_id = vocabulary["_"]
        # The ID is computed by offset, because older checkpoints name this token <|nocaptions|>.
        self.no_speech_id = self.no_timestamps_id - 1
        self.timestamp_begin = self.no_timestamps_id + 1
        self.language_ids: dict[str, int] = {}
        """The token ID of each language code. It is empty for an English-only model."""
        if getattr(generation_config, "is_multilingual", True):
            self.language_ids = {code: vocabulary[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in vocabulary}

    def resolve_language_code(self, name: str) -> str:
        """Return Whisper's code for the language `name`, which may be spelled like `zh`, `Chinese` or `zh-HK`."""
        supported_codes = list(self.language_ids) or ["en"]
        code = TO_LANGUAGE_CODE.get(name.lower(), name.lower().replace("_", "-").partition("-")[0])
        if code not in supported_codes:
            hint = (
                "Use zh for Cantonese before large-v3." if code == "yue" else format_suggestion(code, supported_codes)
            )
            raise UserError(f"language {name}: this Whisper model has no token for it. {hint}")
        return code

    def encode_prompt(
        self, context: Sequence[str], language: str | None, timestamps: bool, target_length: int = 0
    ) -> list[int]:
        """Return the decoder prompt. `context` is truncated so that `target_length` more tokens fit the decoder."""
        sot_sequence = [self.sot_id]
        if language in self.language_ids:
            sot_sequence += [self.language_ids[language], self.transcribe_id]
        if not timestamps:
            sot_sequence.append(self.no_timestamps_id)
        terms = self.truncate_context(context, self.get_context_budget(target_length))
        return [self.sot_prev_id, *self._encode_context(terms), *sot_sequence] if terms else sot_sequence

    def get_context_budget(self, target_length: int) -> int:
        """Return the maximum number of context tokens in the prompt for a target of `target_length` tokens."""
        return min(self.max_context_tokens, self.max_length - target_length - PROMPT_SPECIAL_TOKEN_COUNT)

    def can_fit_context(self, context: Sequence[str], target_length: int) -> bool:
        return len(self._encode_context(context)) <= self.get_context_budget(target_length)

    def split_oversized_context(self, context: tuple[str, ...]) -> tuple[str, ...]:
        """If `context` exceeds the prompt, split lines such as `a, b, c` into terms, so that truncation is per term."""
        if len(self._encode_context(context)) <= self.max_context_tokens:
            return context
        terms = (term for line in context for term in parse_term_list(line.strip()) or SEPARATORS.split(line))
        return parse_context(term.strip() for term in terms)

    def truncate_context(self, context: Sequence[str], budget: int) -> Sequence[str]:
        """Drop entries from the end of `context` until it takes at most `budget` tokens."""
        while context and (token_count := len(self._encode_context(context))) > budget:
            # Skipping to twice the proportional estimate avoids tokenizing a very long list once per entry.
            estimated_max_count = 2 * len(context) * max(budget, 0) // token_count
            context = context[: min(len(context) - 1, estimated_max_count)]
        return context

    def encode_text(self, text: str) -> list[int]:
        """Return the token IDs of `text` after `add_prefix_space`, as Whisper generates them."""
        return self.tokenizer.encode(add_prefix_space(text))

    def encode_target(self, segments: Sequence[Segment], timestamps: bool) -> list[int]:
        """Return the token IDs of `segments`, which must not overlap, followed by the end-of-text token."""
        # In timestamp mode, the output must start with a timestamp, even for silence.
        token_ids = [self.timestamp_begin] if timestamps and not segments else []
        for segment in segments:
            text_ids = self.encode_text(segment.text)
            if timestamps:
                start_id = self._encode_timestamp(segment.start_s or 0)
                end_id = max(self._encode_timestamp(segment.end_s or 0), start_id)
                token_ids += [start_id, *text_ids, end_id]
            else:
                token_ids += text_ids
        return [*token_ids, self.eot_id]

    def count_label_tokens(self, segments: Sequence[Segment]) -> int:
        return count_label_tokens(len(self.encode_text(segment.text)) for segment in segments)

    def can_fit_label(self, segments: Sequence[Segment]) -> bool:
        """Return whether `segments` fit the decoder, with timestamps and without a context."""
        return self.count_label_tokens(segments) <= self.max_length

    def parse_segments(self, generated_ids: Sequence[int]) -> list[tuple[Segment, slice]]:
        """Return the segments in the `generated_ids` of one window, each with the range of its tokens.

        If generation stopped inside the last segment, its `end_s` is None and its text may be empty.
        """
        segments = []
        start_s: float | None = None
        text_ids: list[int] = []
        start_index = 0
        for index, token_id in enumerate(generated_ids):
            if token_id >= self.timestamp_begin:
                time_s = (token_id - self.timestamp_begin) / POSITIONS_PER_S
                if text_ids:
                    segment = Segment(self.tokenizer.decode(text_ids).strip(), start_s or 0.0, time_s)
                    segments.append((segment, slice(start_index, index + 1)))
                start_s = None if text_ids else time_s
                start_index = index + 1 if text_ids else index
                text_ids = []
            elif token_id < self.eot_id:
                text_ids.append(token_id)
        if text_ids or start_s is not None:
            segment = Segment(self.tokenizer.decode(text_ids).strip(), start_s or 0.0)
            segments.append((segment, slice(start_index, len(generated_ids))))
        return segments

    def _encode_context(self, terms: Sequence[str]) -> list[int]:
        return self.encode_text(", ".join(term.strip() for term in terms))

    def _encode_timestamp(self, time_s: float) -> int:
        return self.timestamp_begin + round(min(time_s, WINDOW_S) * POSITIONS_PER_S)


def add_prefix_space(text: str) -> str:
    """Normalize the whitespace of `text` and prepend a space, as Whisper does unless the script is unspaced."""
    text = " ".join(text.split())
    return text if UNSPACED_SCRIPT_PATTERN.match(text) else f" {text}"
