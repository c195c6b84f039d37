"""The engine's runner for a speech LLM: packed and chunked prefill, and decode steps that verify drafted tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from asr_ft.audio.decode import Samples
from asr_ft.config.schema import Decoding
from asr_ft.data.feature_cache import Features
from asr_ft.generation.request import GenerationRequest, PrefillOutput
from asr_ft.kernels.cpu_linear import copy_with_onednn_linears
from asr_ft.models.speech_llm.attention import require_full_attention, use_attention_function
from asr_ft.models.speech_llm.fused_step import FusedDecodeStep, round_up_sequence_count
from asr_ft.models.speech_llm.kv_cache import CacheSlot, CacheSpan, KVCache, compute_packed_attention
from asr_ft.runtime.device import disable_cudnn_attention, get_compute_dtype
from asr_ft.runtime.patching import patch_rms_norms

if TYPE_CHECKING:
    from asr_ft.models.speech_llm.model import SpeechLLM

CACHED_ATTENTION = "asr_ft_cached"
# The number of prompt positions of one prefill step, by device type.
PREFILL_TOKENS = {"cpu": 512}
DEFAULT_PREFILL_TOKENS = 2048
# Up to about this many tokens, a decode step is bound by reading the weights. Drafts fill only that idle compute.
DECODE_TOKENS = {"cpu": 16}
DEFAULT_DECODE_TOKENS = 160
MAX_DRAFT_TOKENS = 16


class SpeechLLMRequest(GenerationRequest):
    """A request whose `prompt_ids` have one placeholder for each audio embedding of `samples`."""

    def __init__(self, runner: Any, decoding: Decoding, samples: Samples, prompt_ids: list[int]) -> None:
        super().__init__(runner, decoding)
        self.samples = samples
        self.prompt_ids = prompt_ids

    @property
    def sequence_length(self) -> int:
        """The length of the prompt together with an active hypothesis."""
        return len(self.prompt_ids) + len(self.hypotheses[0].tokens)

    def propose_tokens(self, max_count: int) -> list[int]:
        """Return up to `max_count` tokens that probably follow the hypothesis of a greedy request."""
        return []


class SpeechLLMRunner:
    """Implements ModelRunner for `model`. Each active hypothesis has one slot of the KV cache."""

    def __init__(self, model: SpeechLLM[Any, Any]) -> None:
        self.model = model
        self.language_model = copy_with_onednn_linears(model.language_model)
        self.device = self.language_model.device
        self.prefill_tokens = PREFILL_TOKENS.get(self.device.type, DEFAULT_PREFILL_TOKENS)
        self.decode_tokens = DECODE_TOKENS.get(self.device.type, DEFAULT_DECODE_TOKENS)
        dtype = get_compute_dtype(self.language_model.get_input_embeddings().weight)
        self.kv_cache = KVCache(self.language_model.config, self.device, dtype)
        lm_head = copy_with_onednn_linears(model.get_lm_head())
        self._compute_logits = partial(_compute_logits, lm_head, model.spec.logit_scale)
        self.fused_step = FusedDecodeStep(self.language_model, self._compute_logits, dtype)
        self._slots: dict[SpeechLLMRequest, list[CacheSlot]] = {}
        self._chunked_prefills: dict[SpeechLLMRequest, Iterator[PrefillOutput | None]] = {}

    def prefill(self, requests: Sequence[SpeechLLMRequest]) -> PrefillOutput | None:
        """Prefill the leading short `requests` as one packed sequence, or the next chunk of a long one."""
        total_lengths = itertools.accumulate(request.sequence_length for request in requests)
        short_requests = requests[: sum(total_length <= self.prefill_tokens for total_length in total_lengths)]
        if not short_requests:
            return next(self._chunked_prefills.setdefault(requests[0], self._iter_chunked_prefill(requests[0])))
        features = self.model.extract_features([request.samples for request in short_requests])
        embeddings = torch.cat([self._embed_input(*pair) for pair in zip(short_requests, features, strict=True)])
        spans = [CacheSpan(self._allocate_slot(request), 0, request.sequence_length) for request in short_requests]
        last_indices = [end - 1 for end in itertools.accumulate(span.length for span in spans)]
        return PrefillOutput(short_requests, self._compute_logits(self._run_eager(embeddings, spans)[last_indices]))

    def decode(self, requests: Sequence[SpeechLLMRequest]) -> Tensor:
        sequence_count = round_up_sequence_count(sum(len(request.hypotheses) for request in requests))
        max_draft_count = min(MAX_DRAFT_TOKENS, self.decode_tokens // sequence_count - 1)
        spans = []
        token_ids = []
        for request in requests:
            if request.is_greedy and max_draft_count > 0:
                request.draft_ids = request.propose_tokens(max_draft_count)
            # A step overwrites the cached positions of the drafts that the previous step rejected.
            start = request.sequence_length - 1
            for hypothesis, slot in zip(request.hypotheses, self._assign_slots(request, start), strict=True):
                spans.append(CacheSpan(slot, start, 1 + len(request.draft_ids)))
                slot.reserve(spans[-1].end)
                token_ids += [hypothesis.tokens[-1], *request.draft_ids]
        return self.fused_step(spans, token_ids, partial(self._decode_eagerly, spans, token_ids))

    def free(self, request: SpeechLLMRequest) -> None:
        self._chunked_prefills.pop(request, None)
        self.kv_cache.free_slots += self._slots.pop(request, [])

    def release_memory(self) -> None:
        self.kv_cache.free_slots.clear()

    def _iter_chunked_prefill(self, request: SpeechLLMRequest) -> Iterator[PrefillOutput | None]:
        """Yield None after each chunk of audio or of the prompt, so that the engine can serve other requests."""
        features = yield from self.model.extract_features_in_steps(request.samples)
        embeddings = self._embed_input(request, features)
        slot = self._allocate_slot(request)
        for start in range(0, len(embeddings), self.prefill_tokens):
            yield None
            chunk = embeddings[start : start + self.prefill_tokens]
            hidden_states = self._run_eager(chunk, [CacheSpan(slot, start, len(chunk))])
        del self._chunked_prefills[request]
        yield PrefillOutput([request], self._compute_logits(hidden_states[-1:]))

    def _embed_input(self, request: SpeechLLMRequest, features: Features) -> Tensor:
        embeddings = self.model.build_input_embeddings(torch.tensor(request.prompt_ids, device=self.device), features)
        generated_ids = request.hypotheses[0].tokens
        return torch.cat([embeddings, self._embed_tokens(generated_ids)]) if generated_ids else embeddings

    def _embed_tokens(self, token_ids: list[int]) -> Tensor:
        return self.language_model.get_input_embeddings()(torch.tensor(token_ids, device=self.device))

    def _allocate_slot(self, request: SpeechLLMRequest) -> CacheSlot:
        slot = self.kv_cache.allocate_slot(request.sequence_length)
        self._slots[request] = [slot]
        return slot

    def _assign_slots(self, request: SpeechLLMRequest, cached_length: int) -> list[CacheSlot]:
        """Return a slot for each hypothesis. The first child reuses its parent's slot, and later ones copy it."""
        if request.beam_count == 1:
            return self._slots[request]
        parent_slots = [self._slots[request][index] for index in request.parent_indices]
        self.kv_cache.free_slots += [slot for slot in self._slots[request] if slot not in parent_slots]
        child_slots = self._slots[request] = []
        for parent_slot in parent_slots:
            if parent_slot in child_slots:
                child_slots.append(self.kv_cache.allocate_slot(cached_length))
                child_slots[-1].copy_from(parent_slot, cached_length)
            else:
                child_slots.append(parent_slot)
        return child_slots

    def _decode_eagerly(self, spans: Sequence[CacheSpan], token_ids: list[int]) -> Tensor:
        return self._compute_logits(self._run_eager(self._embed_tokens(token_ids), spans))

    def _run_eager(self, embeddings: Tensor, spans: Sequence[CacheSpan]) -> Tensor:
        """Run the upstream decoder on the packed `embeddings` of `spans`, and return their hidden states."""
        positions = torch.cat([torch.arange(span.start, span.end) for span in spans]).to(self.device)
        attn_implementation = self.model.model_config.attn_implementation
        cache_attention = partial(compute_packed_attention, spans=spans, attn_implementation=attn_implementation)
        with (
            use_attention_function(self.language_model.config, CACHED_ATTENTION, _cached_attention_forward),
            patch_rms_norms(self.language_model),
            disable_cudnn_attention(),
        ):
            # transformers passes unknown keyword arguments on to the attention function.
            output = self.language_model(
                inputs_embeds=embeddings[None],
                position_ids=positions[None],
                use_cache=False,
                cache_attention=cache_attention,
            )
        return output.last_hidden_state[0]


def _compute_logits(lm_head: nn.Module, logit_scale: float, hidden_states: Tensor) -> Tensor:
    logits = lm_head(hidden_states).float()
    return logits if logit_scale == 1 else logits * logit_scale


def _cached_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    cache_attention: Callable[[nn.Module, Tensor, Tensor, Tensor], Tensor],
    **options: Any,
) -> tuple[Tensor, None]:
    require_full_attention(options)
    return cache_attention(module, query, key, value), None
