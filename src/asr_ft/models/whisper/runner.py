"""The engine's runner for Whisper. Its prefill encodes windows, detects language and silence, and reads the prompts."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from asr_ft.generation.request import PrefillOutput
from asr_ft.kernels.cpu_linear import copy_with_onednn_linears
from asr_ft.models.whisper.cached_decoder import CachedDecoder, RowInput
from asr_ft.models.whisper.padding_subsampling import FULL_PADDING
from asr_ft.models.whisper.request import WhisperRequest
from asr_ft.models.whisper.timestamp_rules import TimestampRules
from asr_ft.runtime.compat import copy_module_with_children
from asr_ft.runtime.device import disable_cudnn_attention

if TYPE_CHECKING:
    from asr_ft.models.whisper.model import WhisperModel

# The padded encoder positions of one prefill step, by device type. For a CPU, that is one full window or a few clips.
PREFILL_POSITIONS = {"cpu": 2900}
DEFAULT_PREFILL_POSITIONS = 24_000
# Padding subsampling changes the log odds between the two most probable languages by less than this margin.
MIN_LANGUAGE_MARGIN = 1.5
# Above this no-speech probability, a window is encoded again with full padding.
NO_SPEECH_RETRY_THRESHOLD = 0.3


@dataclass
class _SequenceMasks:
    """The cache columns of a request's sequences. Each active hypothesis continues every one of its prompts."""

    masks: np.ndarray
    """[hypotheses, prompts, columns]."""

    def append_tokens(self, token_ids: Sequence[int], parent_indices: Sequence[int]) -> RowInput:
        """Extend the sequences of the hypotheses at `parent_indices` by `token_ids`, and return the decoder's input."""
        prompt_count = self.masks.shape[1]
        past_masks = self.masks[parent_indices].reshape(len(token_ids) * prompt_count, -1)
        masks = np.concatenate([past_masks, np.eye(len(past_masks), dtype=bool)], axis=1)
        self.masks = masks.reshape(len(token_ids), prompt_count, -1)
        repeated_ids = [token_id for token_id in token_ids for _ in range(prompt_count)]
        return RowInput(repeated_ids, past_masks.sum(axis=1).tolist(), masks)


class WhisperRunner:
    """Implements ModelRunner for `model`."""

    def __init__(self, model: WhisperModel) -> None:
        self.model = model
        self.lm_head = copy_with_onednn_linears(model.get_lm_head())
        module = copy_module_with_children(model.module, {"proj_out": self.lm_head})
        self.window_encoder = replace(model.window_encoder, module=module)
        self.decoder = CachedDecoder(copy_with_onednn_linears(module.model.decoder))
        self.prefill_positions = PREFILL_POSITIONS.get(module.device.type, DEFAULT_PREFILL_POSITIONS)
        self.timestamp_rules = TimestampRules(module.generation_config, model.spec.prompt_builder.eot_id)
        suppressed_ids = module.generation_config.suppress_tokens or []
        self.suppressed_ids = torch.tensor(suppressed_ids, dtype=torch.long, device=module.device)
        self._sequences: dict[WhisperRequest, _SequenceMasks] = {}

    def prefill(self, requests: Sequence[WhisperRequest]) -> PrefillOutput | None:
        """Prefill the leading `requests`.

        Padding subsampling slightly changes the language and no-speech probabilities. A request for which that could
        change either decision is left for a later step, with full padding.
        """
        requests = self._select_prefill_batch(requests)
        mels = self.window_encoder.compute_mels([request.window.samples for request in requests], [0] * len(requests))
        encoder_output = self.window_encoder.encode_mels(mels, FULL_PADDING if requests[0].needs_full_padding else None)
        self.decoder.add_windows(requests, encoder_output)
        sot_input = _build_prompt_input([[self.model.spec.prompt_builder.sot_id]])
        sot_states = self._run_decoder(dict.fromkeys(requests, sot_input))
        language_log_probs, no_speech_probs = self.window_encoder.detect_language_and_no_speech(sot_states)
        is_subsampled = encoder_output.key_bias is not None
        ready_requests = []
        for request, mel, log_probs, no_speech_prob in zip(
            requests, mels, language_log_probs, no_speech_probs.tolist(), strict=True
        ):
            request.mel = mel
            request.no_speech_prob = no_speech_prob
            if is_subsampled and _is_ambiguous(request, log_probs):
                request.needs_full_padding = True
                self.decoder.remove_window(request)
                continue
            if request.language is None and len(log_probs):
                (request.language,) = self.window_encoder.select_languages(log_probs[None])
            request.select_search(self.model.model_config.hotword_bonus)
            ready_requests.append(request)
        return PrefillOutput(ready_requests, self._prefill_prompts(ready_requests)) if ready_requests else None

    def decode(self, requests: Sequence[WhisperRequest]) -> Tensor:
        inputs = {}
        for request in requests:
            token_ids = [hypothesis.tokens[-1] for hypothesis in request.hypotheses]
            inputs[request] = self._sequences[request].append_tokens(token_ids, request.parent_indices)
        return self._compute_logits(requests, self._run_decoder(inputs))

    @torch.inference_mode()
    def free(self, request: WhisperRequest) -> None:
        self._sequences.pop(request, None)
        request.unbiased_logits = None
        self.decoder.remove_window(request)

    def release_memory(self) -> None:
        if not self.decoder.keys:
            self.decoder = CachedDecoder(self.decoder.decoder)

    def _select_prefill_batch(self, requests: Sequence[WhisperRequest]) -> list[WhisperRequest]:
        """Return the leading `requests` that have the same padding mode and together fit `prefill_positions`."""
        subsampler = FULL_PADDING if requests[0].needs_full_padding else self.window_encoder.subsampler
        batch: list[WhisperRequest] = []
        width = 0
        for request in requests:
            frame_count = len(request.window.samples) // self.window_encoder.extractor.hop_length
            width = max(width, subsampler.count_positions(frame_count))
            exceeds_budget = (len(batch) + 1) * width > self.prefill_positions
            if batch and (exceeds_budget or request.needs_full_padding != batch[0].needs_full_padding):
                break
            batch.append(request)
        return batch

    def _prefill_prompts(self, requests: Sequence[WhisperRequest]) -> Tensor:
        inputs = {}
        output_indices = []
        token_count = 0
        for request in requests:
            sequences = [prompt + request.hypotheses[0].tokens for prompt in request.prompts]
            inputs[request] = _build_prompt_input(sequences)
            last_indices = [end - 1 for end in itertools.accumulate(map(len, sequences))]
            self._sequences[request] = _SequenceMasks(inputs[request].mask[None, last_indices])
            output_indices += [token_count + index for index in last_indices]
            token_count += len(inputs[request].token_ids)
        return self._compute_logits(requests, self._run_decoder(inputs)[output_indices])

    def _run_decoder(self, inputs: dict[WhisperRequest, RowInput]) -> Tensor:
        with disable_cudnn_attention():
            return self.decoder(inputs)

    def _compute_logits(self, requests: Sequence[WhisperRequest], hidden_states: Tensor) -> Tensor:
        """Return the logits under each request's first prompt. `hidden_states` has a row for each of its sequences."""
        sequence_counts = [len(request.hypotheses) * len(request.prompts) for request in requests]
        states_by_request = dict(zip(requests, hidden_states.split(sequence_counts), strict=True))
        biased_requests = [request for request in requests if request.rescorer]
        if biased_requests:
            first_states = [states[:: len(request.prompts)] for request, states in states_by_request.items()]
            hidden_states = torch.cat(first_states + [states_by_request[request][1::2] for request in biased_requests])
        all_logits = self.lm_head(hidden_states).float().index_fill_(1, self.suppressed_ids, -torch.inf)
        sequences = [hypothesis.tokens for request in requests for hypothesis in request.hypotheses]
        row_counts = [len(sequences), *(len(request.hypotheses) for request in biased_requests)]
        logits, *unbiased_logits = all_logits.split(row_counts)
        for request, request_logits in zip(biased_requests, unbiased_logits, strict=True):
            request.unbiased_logits = request_logits
        is_beam = [request.beam_count > 1 for request in requests for _ in request.hypotheses]
        self.timestamp_rules.apply(logits, sequences, is_beam)
        return logits


def _build_prompt_input(sequences: Sequence[list[int]]) -> RowInput:
    """Return the input that fills an empty row with `sequences`, none of which attends to another."""
    sequence_indices = np.repeat(np.arange(len(sequences)), list(map(len, sequences)))
    positions = [position for sequence in sequences for position in range(len(sequence))]
    return RowInput([*itertools.chain(*sequences)], positions, np.tril(sequence_indices[:, None] == sequence_indices))


def _is_ambiguous(request: WhisperRequest, language_log_probs: Tensor) -> bool:
    """Return whether `request` may have no speech, or needs language detection and has a low margin."""
    if request.no_speech_prob > NO_SPEECH_RETRY_THRESHOLD:
        return True
    if request.language or not len(language_log_probs):
        return False
    best_log_prob, second_log_prob = language_log_probs.topk(2).values.tolist()
    return best_log_prob - second_log_prob < MIN_LANGUAGE_MARGIN
