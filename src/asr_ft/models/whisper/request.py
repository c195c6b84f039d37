"""The generation request for one window of Whisper: its search strategy, its prompts and its stop rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import Decoding
from asr_ft.generation.request import BeamCandidate, GenerationRequest, Hypothesis
from asr_ft.models.whisper.hotword_biasing import BiasingState, HotwordRescorer
from asr_ft.models.whisper.prompt import WhisperPromptBuilder
from asr_ft.text.repetition import count_repeated_suffix
from asr_ft.text.term_matching import TermMatcher
from asr_ft.text.terms import split_context

# OpenAI's rule for silence: a high no-speech probability, together with a low mean log probability of the output.
NO_SPEECH_THRESHOLD = 0.6
LOG_PROB_THRESHOLD = -1.0
HOTWORD_BEAM_COUNT = 5


@dataclass(frozen=True)
class Window:
    samples: Samples
    context: Sequence[str] = ()
    language: str | None = None
    has_confident_speech: bool = True
    """The VAD's result. If it is false, a high no-speech probability alone discards the output."""


class WhisperRequest(GenerationRequest[BiasingState]):
    """A request for `window`. The runner's prefill sets `mel`, `language` and `no_speech_prob`."""

    def __init__(self, runner: Any, decoding: Decoding, window: Window) -> None:
        super().__init__(runner, decoding)
        self.window = window
        self.prompt_builder: WhisperPromptBuilder = runner.model.spec.prompt_builder
        self.needs_full_padding = False
        self.mel = torch.empty(0)
        self.language = window.language
        self.no_speech_prob = 0.0
        self.prompts: list[list[int]] = []
        """The prompt with the context. Under contextual biasing, a second prompt without the hotwords follows it."""
        self.rescorer: HotwordRescorer | None = None
        self.unbiased_logits: Tensor | None = None
        """The current logits of the active hypotheses under the second prompt."""

    @property
    def prompt_length(self) -> int:
        return max(map(len, self.prompts))

    @property
    def may_be_silent(self) -> bool:
        return self.no_speech_prob > NO_SPEECH_THRESHOLD

    @property
    def is_hallucination(self) -> bool:
        is_uncertain = self.output.mean_log_prob < LOG_PROB_THRESHOLD or not self.window.has_confident_speech
        return self.may_be_silent and is_uncertain

    def select_search(self, hotword_bonus: float) -> None:
        """Set the beam count, the rescorer and the prompts, which depend on `language` and `no_speech_prob`."""
        prompt_builder = self.prompt_builder
        context = self.window.context
        hotwords, _ = split_context(prompt_builder.truncate_context(context, prompt_builder.max_context_tokens))
        self.beam_count = self.decoding.num_beams or (HOTWORD_BEAM_COUNT if hotwords else 1)
        # On silence, beam search would find a hallucination whose log probability is above LOG_PROB_THRESHOLD.
        if self.may_be_silent or self.decoding.temperature:
            self.beam_count = 1
        contexts = [context]
        self.rescorer = None
        if hotwords and self.beam_count > 1:
            self.rescorer = HotwordRescorer(prompt_builder, TermMatcher(hotwords), hotword_bonus)
            _, background_sentences = split_context(context)
            contexts.append(background_sentences)
        self.prompts = [prompt_builder.encode_prompt(entries, self.language, timestamps=True) for entries in contexts]

    def rescore(self, candidates: Sequence[BeamCandidate[BiasingState]]) -> None:
        if self.rescorer and self.unbiased_logits is not None:
            self.rescorer(candidates, self.unbiased_logits)

    def is_finished(self, hypothesis: Hypothesis) -> bool:
        return (
            hypothesis.tokens[-1] == self.prompt_builder.eot_id
            or self.prompt_length + len(hypothesis.tokens) >= self.prompt_builder.max_length
            or self.count_repeated_tokens(hypothesis) > 0
        )

    def count_repeated_tokens(self, hypothesis: Hypothesis) -> int:
        """Return the number of trailing tokens of `hypothesis` that are repetitions in a loop.

        All timestamps compare as equal, because a repeated segment has new timestamps each time.
        """
        begin = self.prompt_builder.timestamp_begin
        return count_repeated_suffix([token_id if token_id < begin else begin for token_id in hypothesis.tokens])
