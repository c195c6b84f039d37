"""Voice activity detection (VAD) with Silero's sequence model, on ONNX Runtime."""

import functools
import importlib.metadata
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from asr_ft.audio.decode import Samples
from asr_ft.audio.energy_vad import is_silent

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MODEL_PATH = "silero_vad/data/silero_vad_16k_sequence.onnx"
MODEL_SAMPLE_RATE = 16_000
# A model input is one frame, preceded by the last samples of the previous frame.
FRAME_SAMPLES = 512
CONTEXT_SAMPLES = 64
STATE_SHAPE = (1, 1, 128)
FRAME_S = FRAME_SAMPLES / MODEL_SAMPLE_RATE
BLOCK_FRAMES = 32

# The model misses quiet speech, so each frame is scaled by the peak of the frames within this radius.
GAIN_RADIUS_FRAMES = 15
TARGET_PEAK = 0.9
MIN_PEAK = 1e-4

SPEECH_THRESHOLD = 0.5
# Speech under music scores lower, so a lower threshold applies within this radius of a frame above SPEECH_THRESHOLD.
NEARBY_SPEECH_THRESHOLD = 0.3
NEARBY_RADIUS_S = 5.0
# Melodic instruments can exceed SPEECH_THRESHOLD. Confident speech has this mean probability over CONFIDENT_FRAMES.
CONFIDENT_THRESHOLD = 0.9
CONFIDENT_FRAMES = 6

# Non-speech is removed if it lasts this long, and if its power relative to the speech exceeds MIN_REMOVED_LEVEL_DB.
# Quieter audio may be far-field speech that the VAD misses, and does not cause ASR hallucinations.
MIN_REMOVED_S = 3.0
MIN_REMOVED_LEVEL_DB = -15
SPEECH_MARGIN_S = 0.5
# A chunk with this much confident speech suffices for language detection.
LANGUAGE_SPEECH_S = 10.0

type Span = tuple[float, float]
"""Start and end in seconds."""


@dataclass(frozen=True)
class SpeechActivity:
    """The speech probability of each frame of a waveform."""

    probabilities: np.ndarray

    @functools.cached_property
    def speech_mask(self) -> np.ndarray:
        is_nearby = np.zeros(len(self.probabilities), bool)
        radius_frames = round(NEARBY_RADIUS_S / FRAME_S)
        for index in np.flatnonzero(self.probabilities >= SPEECH_THRESHOLD).tolist():
            is_nearby[max(index - radius_frames, 0) : index + radius_frames] = True
        return is_nearby & (self.probabilities >= NEARBY_SPEECH_THRESHOLD)

    def has_speech(self, start_s: float = 0.0, end_s: float | None = None) -> bool:
        start = max(math.floor(start_s / FRAME_S), 0)
        end = None if end_s is None else max(math.ceil(end_s / FRAME_S), 0)
        return bool(self.speech_mask[start:end].any())

    def find_confident_speech(self) -> list[Span]:
        """Return the spans in which the moving average of the speech probability reaches CONFIDENT_THRESHOLD."""
        if not len(self.probabilities):
            return []
        kernel = np.ones(min(CONFIDENT_FRAMES, len(self.probabilities)))
        is_confident = np.convolve(self.probabilities, kernel, "valid") >= CONFIDENT_THRESHOLD * len(kernel)
        return _find_spans(np.convolve(is_confident, kernel) > 0)

    def find_non_speech(self, min_duration_s: float) -> list[Span]:
        spans = _find_spans(~self.speech_mask)
        return [(start_s, end_s) for start_s, end_s in spans if end_s - start_s >= min_duration_s]


def detect_speech(samples: Samples, sample_rate: int) -> SpeechActivity:
    """Run the VAD on `samples` in the calling thread. It is thread-safe and releases the GIL."""
    if sample_rate != MODEL_SAMPLE_RATE:
        samples = soxr.resample(samples, sample_rate, MODEL_SAMPLE_RATE)
    if not len(samples):
        return SpeechActivity(np.zeros(0, np.float32))
    return SpeechActivity(compute_speech_probabilities(samples))


def isolate_speech(samples: Samples, sample_rate: int, activity: SpeechActivity) -> tuple[Samples, float]:
    """Remove long, loud non-speech: trim it at both ends and mute it elsewhere.

    Returns the samples, which are empty if there is no speech, and their start time in `samples`.
    """
    if not activity.has_speech():
        return samples[:0], 0.0
    frame_times_s = np.flatnonzero(activity.speech_mask) * FRAME_S
    speech_power = np.mean(
        [_compute_power(samples, sample_rate, time_s, time_s + FRAME_S) for time_s in frame_times_s.tolist()]
    )
    isolated_samples = samples.copy()
    trim_start = 0
    trim_end = len(samples)
    margin_samples = round(SPEECH_MARGIN_S * sample_rate)
    for start_s, end_s in activity.find_non_speech(MIN_REMOVED_S):
        if _compute_power(samples, sample_rate, start_s, end_s) <= speech_power * 10 ** (MIN_REMOVED_LEVEL_DB / 10):
            continue
        start = round(start_s * sample_rate)
        end = round(end_s * sample_rate)
        if start == 0:
            trim_start = end - margin_samples
        elif end >= len(samples):
            trim_end = start + margin_samples
        else:
            isolated_samples[start + margin_samples : end - margin_samples] = 0
    return isolated_samples[trim_start:trim_end], trim_start / sample_rate


def select_language_sample(chunks: Iterable[Samples], sample_rate: int, vad: bool) -> Samples | None:
    """Return the audio for language detection, or None if there is no speech.

    This is the speech of the first chunk that has LANGUAGE_SPEECH_S of it, or else of the chunk that has the most.
    Without `vad`, it is the first chunk that is not silent.
    """
    if not vad:
        return next((chunk for chunk in chunks if not is_silent(chunk, sample_rate)), None)
    best_sample = None
    best_speech_s = -1.0
    for chunk in chunks:
        activity = detect_speech(chunk, sample_rate)
        speech_s = sum(end_s - start_s for start_s, end_s in activity.find_confident_speech())
        if activity.has_speech() and speech_s > best_speech_s:
            best_sample, _ = isolate_speech(chunk, sample_rate, activity)
            best_speech_s = speech_s
        if best_speech_s >= LANGUAGE_SPEECH_S:
            break
    return best_sample


def _compute_power(samples: Samples, sample_rate: int, start_s: float, end_s: float) -> float:
    span_samples = samples[round(start_s * sample_rate) : round(end_s * sample_rate)]
    return float(span_samples @ span_samples) / max(len(span_samples), 1)


def compute_speech_probabilities(samples: Samples) -> np.ndarray:
    """Return the speech probability of each frame of `samples`, which are at MODEL_SAMPLE_RATE.

    After some seconds of music, the LSTM state suppresses the speech that follows. The state is therefore carried
    over only from a block with speech. Otherwise it is reset and warmed up on the previous block, because a zero
    state misclassifies the onset of music as speech. The first block is warmed up on the second.
    """
    session = _load_session()
    padded_samples = np.pad(samples, (CONTEXT_SAMPLES, -len(samples) % FRAME_SAMPLES))
    frames = sliding_window_view(padded_samples, CONTEXT_SAMPLES + FRAME_SAMPLES)[::FRAME_SAMPLES]
    gains = _compute_gains(frames)
    probabilities = np.empty(len(frames), np.float32)
    zero_state = dict.fromkeys(("h", "c"), np.zeros(STATE_SHAPE, np.float32))
    state = zero_state
    warmup_indices = np.arange(BLOCK_FRAMES, 2 * BLOCK_FRAMES) if len(frames) >= 2 * BLOCK_FRAMES else np.arange(0)
    for start in range(0, len(frames), BLOCK_FRAMES):
        block_indices = np.arange(start, min(start + BLOCK_FRAMES, len(frames)))
        indices = np.concatenate([warmup_indices, block_indices])
        inputs = (frames[indices] * gains[indices, None]).astype(np.float32)
        outputs, hidden_state, cell_state = session.run(["speech_probs", "hn", "cn"], {"input": inputs, **state})
        probabilities[block_indices] = outputs.ravel()[len(warmup_indices) :]
        has_speech = probabilities[block_indices].max() >= SPEECH_THRESHOLD
        state = {"h": hidden_state, "c": cell_state} if has_speech else zero_state
        warmup_indices = np.arange(0) if has_speech else block_indices
    return probabilities


def _compute_gains(frames: np.ndarray) -> np.ndarray:
    peaks = np.maximum(frames.max(axis=1), -frames.min(axis=1))
    neighborhoods = sliding_window_view(np.pad(peaks, GAIN_RADIUS_FRAMES), 2 * GAIN_RADIUS_FRAMES + 1)
    return TARGET_PEAK / np.maximum(neighborhoods.max(axis=1), MIN_PEAK)


def _find_spans(mask: np.ndarray) -> list[Span]:
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    return [(start * FRAME_S, end * FRAME_S) for start, end in edges.tolist()]


@functools.cache
def _load_session() -> InferenceSession:
    # ONNX Runtime would otherwise store a device ID and upload usage events from a background thread.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    # Without a thread pool, the session is fork-safe and does not compete with torch's threads.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    # The silero_vad package is not imported, because that calls torch.set_num_threads(1).
    model_path = importlib.metadata.distribution("silero-vad").locate_file(MODEL_PATH)
    return onnxruntime.InferenceSession(str(model_path), options, providers=["CPUExecutionProvider"])
