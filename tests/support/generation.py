"""Drive runners and the engine directly, without the transcription pipeline."""

import torch
import torch.nn.functional as F

from asr_ft import Decoding
from asr_ft.generation.sampler import advance_requests
from asr_ft.models.speech_llm.runner import SpeechLLMRequest
from tests.support.audio import generate_sine

GREEDY = Decoding()
SCRIPTED_LOGIT = 100.0


class EndlessRequest(SpeechLLMRequest):
    """A speech LLM request without a stop rule. It proposes the tokens that follow its output in `expected_ids`."""

    expected_ids = ()

    def is_finished(self, hypothesis):
        return False

    def propose_tokens(self, max_count):
        return list(self.expected_ids[len(self.hypotheses[0].tokens) :][:max_count])


def prefill_requests(runner, requests):
    """Return the logits after the prompts of `requests`."""
    logits_by_request = {}
    while waiting_requests := [request for request in requests if request not in logits_by_request]:
        if output := runner.prefill(waiting_requests):
            logits_by_request.update(zip(output.requests, output.logits, strict=True))
    return torch.stack([logits_by_request[request] for request in requests])


@torch.inference_mode()
def compute_forced_logits(runner, requests, targets):
    """Return the logits after the prompt and after each token of the equally long `targets`, [requests, steps, ids]."""
    logits = [prefill_requests(runner, requests)]
    for token_ids in zip(*targets, strict=True):
        for request, token_id in zip(requests, token_ids, strict=True):
            request.hypotheses[0].append_token(token_id, 0.0)
        logits.append(runner.decode(requests).clone())
    return torch.stack(logits, dim=1)


def run_to_completion(engine):
    """Step `engine` until it has no requests, and return the number of steps."""
    step_count = 0
    while engine.scheduler.requests:
        engine.step()
        step_count += 1
    return step_count


def create_tone_request(runner, duration_s, decoding=GREEDY, context=()):
    """Return an EndlessRequest for a tone, to the `runner` of a VibeVoice model."""
    spec = runner.model.spec
    samples = generate_sine(duration_s, 440, spec.sample_rate).astype("float32")
    return EndlessRequest(runner, decoding, samples, spec.prompt_builder.encode_prompt(len(samples), context))


def compute_scripted_logits(request, token_ids, vocabulary_size):
    """Return the logits of one step of `request` that select `token_ids`, also at every fallback temperature."""
    start = len(request.hypotheses[0].tokens)
    selected_ids = [token_ids[min(start + row, len(token_ids) - 1)] for row in range(request.logit_row_count)]
    return SCRIPTED_LOGIT * F.one_hot(torch.tensor(selected_ids), vocabulary_size).float()


def script_outputs(patch, get_token_ids, request_class=object):
    """Make each single-beam request of `request_class` generate `get_token_ids(request)`, by replacing its logits."""

    def advance_with_script(requests, logits):
        if isinstance(requests[0], request_class):
            rows = [compute_scripted_logits(request, get_token_ids(request), logits.shape[1]) for request in requests]
            logits = torch.cat(rows)
        advance_requests(requests, logits)

    patch.setattr("asr_ft.generation.engine.advance_requests", advance_with_script)
