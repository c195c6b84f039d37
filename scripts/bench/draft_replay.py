"""Replay speculative decoding with reference transcripts in place of VibeVoice's greedy output."""

import base64
import json
import statistics
import time
from dataclasses import dataclass, replace
from pathlib import Path

from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from asr_ft import Transcriber
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.models.speech_llm.runner import MAX_DRAFT_TOKENS
from asr_ft.models.vibevoice import prompt
from asr_ft.models.vibevoice.drafter import VibeVoiceDrafter


@dataclass(frozen=True)
class ReplayedPass:
    """One forward pass, which outputs the `accepted_count` agreeing draft tokens and one more token."""

    draft_count: int
    accepted_count: int
    drafter_time_s: float


class _LocalTikTokenConverter(TikTokenConverter):
    """Reads the vocabulary file without the tiktoken package, which the base class imports."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url):
        entries = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
        return {base64.b64decode(token, validate=True): int(rank) for token, rank in entries}


def load_prompt_builder(vocabulary_path):
    """Return a PromptBuilder with Qwen2's pre-tokenizer, VibeVoice's special tokens and a `.tiktoken` vocabulary."""
    try:
        vocabulary, merges = _LocalTikTokenConverter().extract_vocab_merges_from_model(str(vocabulary_path))
    except (OSError, ValueError) as error:
        raise SystemExit(f"--vocabulary {vocabulary_path}: {error}. Pass a file such as qwen.tiktoken.") from error
    tokenizer = Qwen2Tokenizer(vocab=vocabulary, merges=merges)
    tokenizer.add_special_tokens({"extra_special_tokens": list(prompt.SPECIAL_TOKENS)})
    return prompt.PromptBuilder(tokenizer)


def replay_drafts(drafter, target_ids, max_draft_count=MAX_DRAFT_TOKENS):
    """Return the passes in which a model whose greedy output is `target_ids` verifies the drafts of `drafter`."""
    generated_ids = []
    passes = []
    while len(generated_ids) < len(target_ids):
        position = len(generated_ids)
        start_time = time.perf_counter()
        draft_ids = drafter.propose_tokens(generated_ids, max_draft_count)
        drafter_time_s = time.perf_counter() - start_time
        # The last target token is output by a pass, so it never counts as an accepted draft token.
        max_accepted_count = min(len(draft_ids), len(target_ids) - position - 1)
        mismatches = (index for index in range(max_accepted_count) if draft_ids[index] != target_ids[position + index])
        accepted_count = next(mismatches, max_accepted_count)
        generated_ids += target_ids[position : position + accepted_count + 1]
        passes.append(ReplayedPass(len(draft_ids), accepted_count, drafter_time_s))
    return passes


def replay_recording(prompt_builder, recording, draft_segments=(), context=(), max_draft_count=MAX_DRAFT_TOKENS):
    """Return the passes that generate the labels of `recording`, of which the drafter receives only the duration."""
    drafter = VibeVoiceDrafter(prompt_builder, [], recording.known_duration_s, context, draft_segments)
    target_ids = prompt_builder.encode_target(recording)
    # Generation stops at TURN_END.
    stop_index = target_ids.index(prompt_builder.special_token_ids[prompt.TURN_END])
    return replay_drafts(drafter, target_ids[: stop_index + 1], max_draft_count)


def summarize_passes(passes):
    draft_count = sum(forward_pass.draft_count for forward_pass in passes)
    accepted_count = sum(forward_pass.accepted_count for forward_pass in passes)
    return {
        "tokens": accepted_count + len(passes),
        "passes": len(passes),
        "tokens_per_pass": 1 + accepted_count / len(passes),
        "drafted_per_pass": draft_count / len(passes),
        "acceptance_rate": accepted_count / max(draft_count, 1),
        "drafter_us_per_call": 1e6 * statistics.fmean(forward_pass.drafter_time_s for forward_pass in passes),
    }


def benchmark_vibevoice_drafts(work_directory, options):
    """Count the tokens per forward pass on the labels of --test, without and with the transcript of --draft_model."""
    prompt_builder = load_prompt_builder(options.vocabulary)
    recordings = resolve_durations(read_recordings([options.test]))
    segments_by_source = {"schema": [()] * len(recordings)}
    if options.draft_model:
        transcriber = Transcriber(options.draft_model, language=options.language)
        # A label's hotwords are derived from its text, so the draft model does not receive them.
        transcripts = transcriber.transcribe_many([replace(recording, context=()) for recording in recordings])
        segments_by_source[f"schema, {options.draft_model}"] = [transcript.segments for transcript in transcripts]
    for source, draft_transcripts in segments_by_source.items():
        passes = []
        for recording, draft_segments in zip(recordings, draft_transcripts, strict=True):
            passes += replay_recording(prompt_builder, recording, draft_segments)
        if options.passes:
            # The file of the last source remains.
            counts = [(forward_pass.draft_count, forward_pass.accepted_count) for forward_pass in passes]
            options.passes[0].write_text(json.dumps(counts), encoding="utf-8")
        yield {"drafts": source} | summarize_passes(passes)
