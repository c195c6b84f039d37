"""A runner over scripted distributions, which records its steps."""

import torch

from asr_ft import Decoding
from asr_ft.generation.request import GenerationRequest, PrefillOutput

EOS_TOKEN = 2
# The most probable first token leads to a less probable sequence than the other one does.
PROBABILITIES_BY_PREFIX = {(): [0.6, 0.4, 0], (0,): [0.35, 0.25, 0.4], (1,): [0.05, 0.05, 0.9]}
DEFAULT_PROBABILITIES = [0.3, 0.3, 0.4]


class FakeRequest(GenerationRequest):
    """It ends at EOS_TOKEN, or after exactly `max_new_tokens` with `ignores_eos`."""

    def __init__(self, runner, ignores_eos=False, prefill_step_count=1, **options):
        super().__init__(runner, Decoding(**options))
        self.ignores_eos = ignores_eos
        self.remaining_prefill_steps = prefill_step_count

    def is_finished(self, hypothesis):
        return hypothesis.tokens[-1] == EOS_TOKEN and not self.ignores_eos


class FakeRunner:
    """It runs out of memory if more than `max_cached_count` requests have a cache."""

    def __init__(self, max_cached_count=100):
        self.max_cached_count = max_cached_count
        self.cached_requests = set()
        self.decode_batches = []

    def prefill(self, requests):
        requests[0].remaining_prefill_steps -= 1
        if requests[0].remaining_prefill_steps > 0:
            return None
        requests = [request for request in requests if request.remaining_prefill_steps <= 1]
        self.cached_requests.update(requests)
        return PrefillOutput(requests, self._compute_logits(requests))

    def decode(self, requests):
        assert self.cached_requests.issuperset(requests)
        self.decode_batches.append(list(requests))
        return self._compute_logits(requests)

    def free(self, request):
        self.cached_requests.discard(request)

    def release_memory(self):
        assert not self.cached_requests

    def _compute_logits(self, requests):
        if len(self.cached_requests) > self.max_cached_count:
            raise torch.OutOfMemoryError
        prefixes = [tuple(hypothesis.tokens) for request in requests for hypothesis in request.hypotheses]
        return torch.tensor([PROBABILITIES_BY_PREFIX.get(prefix, DEFAULT_PROBABILITIES) for prefix in prefixes]).log()
