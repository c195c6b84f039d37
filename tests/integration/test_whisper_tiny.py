"""The pretrained whisper-tiny on the toy dialogues: decoding, forced alignment, training and export."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from asr_ft import Decoding, Segment, Transcriber
from asr_ft.audio.decode import read_audio
from asr_ft.cli import main
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import read_recordings
from asr_ft.models.whisper.alignment import ForcedAligner
from asr_ft.models.whisper.padding_subsampling import (
    FULL_PADDING,
    INFERENCE_SUBSAMPLER,
    TRAINING_SUBSAMPLER,
    build_encoder_inputs,
    run_encoder,
)
from asr_ft.scoring.scores import compute_scores
from asr_ft.testing import synthetic
from tests.support.constants import ROOT, TOY_DATASET
from tests.support.subprocesses import run_python_checked

WHISPER_TINY = "openai/whisper-tiny"
SAMPLE_RATE = 16_000
GREEDY = Decoding(num_beams=1)
pytestmark = [pytest.mark.xdist_group("whisper-tiny"), pytest.mark.network, pytest.mark.slow]


class DemoRun(NamedTuple):
    directory: Path
    stdout: str


def run_command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def load_waveform(recording):
    return read_audio(recording.audio_path, SAMPLE_RATE)


def compute_rates(references, hypotheses):
    return compute_scores(references, hypotheses).get_rates()


def generate_with_transformers(module, processor, recording, **options):
    features = processor(load_waveform(recording), sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    token_ids = module.generate(features, language="en", **options)
    return processor.decode(token_ids[0], skip_special_tokens=True).strip()


@pytest.fixture(scope="module")
def held_out():
    return resolve_durations(read_recordings([TOY_DATASET / "test"]))


@pytest.fixture(scope="module")
def base_transcriber():
    return Transcriber(WHISPER_TINY, precision="float32", padding="exact", device="cpu")


@pytest.fixture(scope="module")
def greedy_results(base_transcriber, held_out):
    return base_transcriber.transcribe_many(held_out[:4], decoding=GREEDY)


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    return DemoRun(directory, run_python_checked(ROOT / "scripts/demo.py", f"output_dir={directory}"))


@pytest.fixture(scope="module")
def tuned_transcriber(demo_run):
    return Transcriber(lora_path=demo_run.directory)


@pytest.fixture(scope="module")
def run_outputs_directory(demo_run, tmp_path_factory):
    """A directory with an export in `merged` and JSON `transcripts`, from a run that has since been deleted."""
    directory = tmp_path_factory.mktemp("run_outputs")
    run_directory = shutil.copytree(demo_run.directory, directory / "run")
    run_command("export", "--lora_path", run_directory, "--output_dir", directory / "merged")
    output_options = ["--format", "json", "--output_dir", directory / "transcripts"]
    run_command("transcribe", "--lora_path", run_directory, "--audio_dir", TOY_DATASET / "test", *output_options)
    shutil.rmtree(run_directory)
    return directory


@pytest.fixture(scope="module")
def results_after_untimed_training(held_out, tmp_path_factory):
    """The transcripts of `held_out`, without hotwords, by a model that was trained on single untimed sentences."""
    directory = tmp_path_factory.mktemp("untimed")
    rows = [
        {
            "audio_path": str(recording.audio_path),
            "offset": segment.start_s,
            "duration": segment.end_s - segment.start_s,
            "text": segment.text,
        }
        for recording in read_recordings([TOY_DATASET / "train"])[:24]
        for segment in recording.segments
    ]
    (directory / "clips.jsonl").write_text("\n".join(map(json.dumps, rows)))
    paths = [f"model.path={WHISPER_TINY}", f"data.dir={directory / 'clips.jsonl'}", f"output_dir={directory / 'run'}"]
    run_command("train", "model=whisper", *paths)
    transcriber = Transcriber(lora_path=directory / "run")
    return transcriber.transcribe_many([replace(recording, context=()) for recording in held_out])


@pytest.fixture(scope="module")
def long_file_transcription(base_transcriber, held_out, tmp_path_factory):
    """The result and the streamed segments for three dialogues, with ten minutes of silence before the last."""
    first, second, third = map(load_waveform, held_out[:3])
    audio_path = tmp_path_factory.mktemp("long") / "long.wav"
    synthetic.write_wav(audio_path, np.concatenate([first, second, np.zeros(600 * SAMPLE_RATE), third]))
    streamed_segments = []
    return base_transcriber.transcribe(audio_path, on_segment=streamed_segments.append), streamed_segments


@pytest.mark.parametrize("index", range(3))
def test_greedy_decoding_with_full_padding_matches_transformers(base_transcriber, held_out, greedy_results, index):
    model = base_transcriber.model
    processor = model.spec.processor
    prompt_ids = processor.get_prompt_ids(", ".join(held_out[index].context), return_tensors="pt")
    options = {"prompt_ids": prompt_ids, "return_timestamps": True}
    assert greedy_results[index].text == generate_with_transformers(model.module, processor, held_out[index], **options)


def test_contextual_biasing_has_fewer_errors_than_prompting_alone(base_transcriber, held_out, greedy_results):
    prompted_rates = compute_rates(held_out[:4], greedy_results)
    biased_rates = compute_rates(held_out[:4], base_transcriber.transcribe_many(held_out[:4]))
    assert biased_rates["b_wer"] < prompted_rates["b_wer"]
    assert biased_rates["wer"] < prompted_rates["wer"]


def test_hotword_bonus_controls_hotword_recall(base_transcriber, held_out, monkeypatch):
    def measure_recall(bonus):
        monkeypatch.setattr(base_transcriber.model.model_config, "hotword_bonus", bonus)
        return compute_rates(held_out[:1], base_transcriber.transcribe_many(held_out[:1]))["hotword_recall"]

    assert measure_recall(-100) == 0
    assert measure_recall(3) > 0.5


def test_subsampled_padding_is_more_accurate_than_no_padding(base_transcriber, held_out):
    window_encoder = base_transcriber.model.window_encoder
    (mel,) = window_encoder.compute_mels([load_waveform(held_out[0])], [0])
    position_count = mel.shape[1] // 2

    def encode_speech(subsampler):
        return window_encoder.encode_mels([mel], subsampler).states[0, :position_count]

    expected = encode_speech(FULL_PADDING)
    batched_mel = build_encoder_inputs([mel], TRAINING_SUBSAMPLER).mel
    unpadded = run_encoder(window_encoder.module.model.encoder, batched_mel, torch.arange(position_count)[None], None)[
        0
    ]
    inference_error = (encode_speech(INFERENCE_SUBSAMPLER) - expected).norm()
    training_error = (encode_speech(TRAINING_SUBSAMPLER) - expected).norm()
    assert inference_error < training_error < (unpadded - expected).norm()


def test_create_windows_splits_an_untimed_transcript_between_its_turns(base_transcriber):
    (reference,) = resolve_durations(read_recordings([TOY_DATASET / "train/41.json"]))
    windows = base_transcriber.model.create_windows([replace(reference, segments=(Segment(reference.text),))])
    assert len(windows) > 1
    assert " ".join(window.text for window in windows) == reference.text
    for window in windows[1:]:
        preceding_text = " ".join(turn.text for turn in reference.segments if turn.end_s < window.offset_s + 0.4)
        assert reference.text.startswith(f"{preceding_text} {window.text}")
        assert not any(turn.start_s + 0.3 < window.offset_s < turn.end_s - 0.4 for turn in reference.segments)


@pytest.mark.parametrize("index", range(3))
def test_align_words_ends_a_turn_in_the_following_pause(base_transcriber, held_out, index):
    dialogue = held_out[index]
    words = ForcedAligner(base_transcriber.model.window_encoder).align_words(
        dialogue.text, load_waveform(dialogue), "en"
    )
    first_turn, second_turn, *_ = dialogue.segments
    assert first_turn.end_s < words[len(first_turn.text.split()) - 1].end_s < second_turn.start_s + 0.2


def test_demo_lowers_the_word_error_rate(demo_run):
    scores = json.loads((demo_run.directory / "metrics.json").read_text())["eval"]
    assert scores["tuned"]["wer"]["rate"] < 0.6 * scores["base"]["wer"]["rate"]


def test_demo_prints_a_corrected_hotword(demo_run):
    assert "is now right" in demo_run.stdout


@pytest.mark.parametrize(("noise_std", "duration_s"), [(0, 3), (0.001, 12), (0.01, 5)])
def test_tuned_model_inserts_no_hotwords_into_silence(tuned_transcriber, held_out, tmp_path, noise_std, duration_s):
    noise = noise_std * np.random.default_rng(0).standard_normal(SAMPLE_RATE * duration_s)
    synthetic.write_wav(tmp_path / "silence.wav", noise)
    assert tuned_transcriber.transcribe(tmp_path / "silence.wav", held_out[0].context).text == ""


def test_untimed_training_preserves_language_detection(results_after_untimed_training):
    assert {result.language for result in results_after_untimed_training} == {"en"}


def test_untimed_training_generalizes_to_dialogues(results_after_untimed_training, held_out):
    assert compute_rates(held_out, results_after_untimed_training)["wer"] < 0.3


def test_untimed_training_preserves_timestamps(results_after_untimed_training, held_out):
    actual_ends_s = [result.segments[-1].end_s for result in results_after_untimed_training]
    assert actual_ends_s == pytest.approx([dialogue.segments[-1].end_s for dialogue in held_out], abs=1.0)


def test_json_transcripts_are_readable_as_training_data(run_outputs_directory, held_out):
    recordings = resolve_durations(read_recordings([run_outputs_directory / "transcripts"]))
    assert [recording.audio_path for recording in recordings] == [dialogue.audio_path for dialogue in held_out]


def test_export_transcribes_in_transformers_without_its_run(run_outputs_directory, held_out):
    module = WhisperForConditionalGeneration.from_pretrained(run_outputs_directory / "merged")
    processor = WhisperProcessor.from_pretrained(run_outputs_directory / "merged")
    assert generate_with_transformers(module, processor, held_out[0])


@torch.inference_mode()
def test_export_logits_match_the_peft_model(run_outputs_directory, demo_run):
    merged_model = WhisperForConditionalGeneration.from_pretrained(run_outputs_directory / "merged")
    base_model = WhisperForConditionalGeneration.from_pretrained(WHISPER_TINY)
    peft_model = PeftModel.from_pretrained(base_model, demo_run.directory)
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50258, 50259]])}
    torch.testing.assert_close(merged_model(**inputs).logits, peft_model(**inputs).logits, rtol=0, atol=2e-3)


def test_ct2_export_in_faster_whisper_matches_the_transcriber(cli, demo_run, tuned_transcriber, held_out, tmp_path):
    import faster_whisper

    cli("export", "--lora_path", demo_run.directory, "--format", "ct2", "--output_dir", tmp_path)
    clip = replace(held_out[0], context=())
    ct2_model = faster_whisper.WhisperModel(str(tmp_path), "cpu")
    segments, _ = ct2_model.transcribe(str(clip.audio_path), "en", beam_size=1, temperature=0)
    ct2_result = replace(clip, segments=(Segment("".join(segment.text for segment in segments)),))
    assert compute_rates(tuned_transcriber.transcribe_many([clip]), [ct2_result])["wer"] < 0.1


def test_long_file_streams_every_segment(long_file_transcription):
    result, streamed_segments = long_file_transcription
    assert tuple(streamed_segments) == result.segments


def test_long_file_reports_its_language(long_file_transcription):
    result, _ = long_file_transcription
    assert result.language == "en"


def test_long_file_is_transcribed_to_its_end(long_file_transcription, held_out):
    result, _ = long_file_transcription
    assert result.segments[-1].end_s == pytest.approx(result.known_duration_s, abs=2)
    reference = replace(result, segments=(Segment(" ".join(dialogue.text for dialogue in held_out[:3])),))
    # The threshold is high because the base model misspells all of the names.
    assert compute_rates([reference], [result])["wer"] < 0.5
