"""A generation request with its hypotheses, and the interface of the runner that computes their logits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from asr_ft.config.schema import Decoding

# normalized_score = (log_prob + bias_score) / (len(tokens) + LENGTH_PENALTY_OFFSET). With an offset of 0,
# one extra high-probability token would raise the score of a short hypothesis too much.
LENGTH_PENALTY_OFFSET = 10


@dataclass
class Hypothesis[StateT = Any]:
    """The tokens generated so far for one prompt."""

    tokens: list[int] = field(default_factory=list)
    token_log_probs: list[float] = field(default_factory=list)
    log_prob: float = 0.0
    bias_score: float = 0.0
    """The cumulative score that rescoring has added, in nats."""
    scorer_state: StateT | None = None
    """The state of the rescorer. An extension of this hypothesis inherits it, together with `bias_score`."""

    @property
    def mean_log_prob(self) -> float:
        return self.log_prob / max(len(self.tokens), 1)

    @property
    def normalized_score(self) -> float:
        """The length-normalized score. Without normalization, beam search would favor the shortest hypothesis."""
        return (self.log_prob + self.bias_score) / (len(self.tokens) + LENGTH_PENALTY_OFFSET)

    def append_token(self, token_id: int, log_prob: float) -> None:
        self.tokens.append(token_id)
        self.token_log_probs.append(log_prob)
        self.log_prob += log_prob

    def fork(self) -> Hypothesis[StateT]:
        return Hypothesis([*self.tokens], [*self.token_log_probs], self.log_prob, self.bias_score, self.scorer_state)


class BeamCandidate[StateT = Any](NamedTuple):
    """A hypothesis that extends the active hypothesis at `parent_index` by one token."""

    parent_index: int
    hypothesis: Hypothesis[StateT]


class PrefillOutput(NamedTuple):
    requests: Sequence[GenerationRequest]
    """The requests whose prefill is complete."""
    logits: Tensor
    """One row for each of `requests`."""


class ModelRunner[RequestT: GenerationRequest](Protocol):
    """One model, or one model with one adapter, and its KV cache. All logits are float32."""

    def prefill(self, requests: Sequence[RequestT], /) -> PrefillOutput | None:
        """Do a bounded amount of prefill for the first of `requests`, and for as many others as fit that bound.

        The input includes the tokens that a preempted request has generated. Return None if no prefill is complete.
        """

    def decode(self, requests: Sequence[RequestT], /) -> Tensor:
        """Feed the last token of each active hypothesis, and return `logit_row_count` rows for each of `requests`."""

    def free(self, request: RequestT, /) -> None:
        """Make the KV cache of `request`, if it has one, available to other requests."""

    def release_memory(self) -> None:
        """Deallocate the memory that is retained for future requests."""


class GenerationRequest[StateT = Any](ABC):
    """One prompt with its own `decoding` options and random generator. `runner` selects its model and adapter.

    A family's subclass holds the inputs and defines the stop rule.
    """

    def __init__(self, runner: ModelRunner[Any], decoding: Decoding) -> None:
        self.runner = runner
        self.decoding = decoding
        self.beam_count = decoding.beam_count
        """The runner may change it during prefill."""
        self.generator = torch.Generator().manual_seed(decoding.seed)
        self.hypotheses = [Hypothesis[StateT]()]
        """The active hypotheses."""
        self.parent_indices = [0]
        """For each active hypothesis, the index of the one that it extends among those of the previous step."""
        self.finished_hypotheses: list[Hypothesis[StateT]] = []
        self.draft_ids: list[int] = []
        """The drafted tokens that the current step verifies. The runner sets them."""
        self.error: Exception | None = None

    @abstractmethod
    def is_finished(self, hypothesis: Hypothesis[StateT]) -> bool:
        """Return whether generation stops after the last token of `hypothesis`."""

    def rescore(self, candidates: Sequence[BeamCandidate[StateT]]) -> None:  # noqa: B027
        """Update the `bias_score` and `scorer_state` of each candidate's hypothesis, before beam search prunes them."""

    @property
    def is_done(self) -> bool:
        return not self.hypotheses

    @property
    def is_greedy(self) -> bool:
        """Whether each token is the argmax of the model's logits."""
        return self.beam_count == 1 and not self.decoding.temperature and self.decoding.repetition_penalty == 1

    @property
    def logit_row_count(self) -> int:
        return len(self.hypotheses) + len(self.draft_ids)

    @property
    def output(self) -> Hypothesis[StateT]:
        """The tokens that no later step changes. Under beam search, there are none until the request is done."""
        if self.is_done:
            return max(self.finished_hypotheses, key=lambda hypothesis: hypothesis.normalized_score)
        return self.hypotheses[0] if self.beam_count == 1 else Hypothesis()

    def should_stop(self, hypothesis: Hypothesis[StateT]) -> bool:
        return self.is_finished(hypothesis) or len(hypothesis.tokens) == self.decoding.max_new_tokens

    def stop(self) -> None:
        """Finish the active hypotheses with the tokens that they have."""
        self.finished_hypotheses += self.hypotheses
        self.hypotheses = []

    def reset_for_prefill(self) -> None:
        """Prepare for a repeated prefill. A single hypothesis continues, and a beam search starts again."""
        if self.beam_count > 1:
            self.hypotheses = [Hypothesis()]
            self.finished_hypotheses = []
        self.parent_indices = [0]
        self.draft_ids = []
