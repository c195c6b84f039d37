"""A corpus of real-world file types trains like a clean corpus with the same content in WAV and JSON files."""

import json
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
import xlsxwriter

from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import DataConfig, ModelConfig
from asr_ft.data.audio_loader import load_waveforms
from asr_ft.data.corpus import read_corpus, validate_corpus
from asr_ft.models.registry import create_spec
from asr_ft.runtime.device import Placement
from asr_ft.testing.synthetic import SAMPLE_RATE, write_wav
from tests.support.constants import TOY_DATASET
from tests.support.subprocesses import run_python_checked
from tests.training.helpers import build_whisper_overrides, load_metrics

AUDIO_DELAY_S = 2
VIDEO_COUNT = 6
WORKBOOK_COUNT = 10
HELD_OUT_COUNT = 8
MAX_ERROR_RATIO = 0.8
KOREAN_TEXT = "밸브는 금요일에 출하되고, 창고에는 제가 미리 연락하겠습니다."
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("mixed-corpus")]


@dataclass(frozen=True)
class Corpora:
    mixed_directory: Path
    clean_directory: Path


def write_video(path, samples):
    """Write a Matroska file whose audio track starts AUDIO_DELAY_S after its video track."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("mpeg4", rate=1, width=16, height=16)
        audio = container.add_stream("pcm_s16le", rate=SAMPLE_RATE, layout="mono")
        for second in range(AUDIO_DELAY_S + len(samples) // SAMPLE_RATE):
            image = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            image.pts = second
            container.mux(video.encode(image))
        container.mux(video.encode(None))
        frame = av.AudioFrame.from_ndarray((samples * 32767).astype(np.int16)[None], "s16", "mono")
        frame.rate = SAMPLE_RATE
        frame.time_base = Fraction(1, SAMPLE_RATE)
        frame.pts = AUDIO_DELAY_S * SAMPLE_RATE
        container.mux(audio.encode(frame) + audio.encode(None))


def format_srt(cues):
    def format_time(time_s):
        return f"00:00:{time_s:06.3f}".replace(".", ",")

    blocks = [f"{format_time(start_s)} --> {format_time(end_s)}\n{text}\n" for start_s, end_s, text in cues]
    return "\n".join(f"{cue_number}\n{block}" for cue_number, block in enumerate(blocks, 1))


def iter_rolling_cues(segments):
    """Yield cues like automatic captions: each repeats the previous line, and a cue of 10 ms scrolls the lines."""
    previous_line = " "
    for segment in segments:
        yield segment["start"], segment["end"], f"{previous_line}\n{segment['text']}"
        yield segment["end"], segment["end"] + 0.01, f"{segment['text']}\n "
        previous_line = segment["text"]


def load_dialogue(index, delay_s=0):
    label = json.loads((TOY_DATASET / f"train/{index:02d}.json").read_bytes())
    segments = [
        {
            "start": round(segment["start"] + delay_s, 2),
            "end": round(segment["end"] + delay_s, 2),
            "text": segment["text"],
        }
        for segment in label["segments"]
    ]
    samples = read_audio(TOY_DATASET / "train" / label["audio_path"], SAMPLE_RATE).clip(-1, 1)
    # Matroska stores durations as integer milliseconds.
    return samples[: len(samples) - len(samples) % (SAMPLE_RATE // 1000)], segments


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    mixed_directory = tmp_path_factory.mktemp("mixed")
    clean_directory = tmp_path_factory.mktemp("clean")

    def write_clean_example(name, samples, **label):
        write_wav(clean_directory / f"{name}.wav", samples)
        (clean_directory / f"{name}.json").write_text(json.dumps(label))

    for index in range(VIDEO_COUNT):
        samples, segments = load_dialogue(index, AUDIO_DELAY_S)
        write_video(mixed_directory / f"video{index}.mkv", samples)
        (mixed_directory / f"video{index}.srt").write_text(format_srt(iter_rolling_cues(segments)))
        write_clean_example(f"video{index}", np.pad(samples, (AUDIO_DELAY_S * SAMPLE_RATE, 0)), segments=segments)

    with xlsxwriter.Workbook(mixed_directory / "labels.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_row(0, 0, ["File name", "Transcription"])
        for row_index in range(1, WORKBOOK_COUNT + 1):
            samples, segments = load_dialogue(VIDEO_COUNT + row_index)
            text = " ".join(segment["text"] for segment in segments)
            write_wav(mixed_directory / f"clip{row_index}.wav", samples)
            sheet.write_row(row_index, 0, [f"clip{row_index}.wav", text])
            write_clean_example(f"clip{row_index}", samples, text=text)

    samples, _ = load_dialogue(VIDEO_COUNT)
    write_wav(mixed_directory / "korean.wav", samples)
    (mixed_directory / "korean.txt").write_bytes(KOREAN_TEXT.encode("cp949"))
    write_clean_example("korean", samples, text=KOREAN_TEXT)
    return Corpora(mixed_directory, clean_directory)


def build_windows(model, directory):
    corpus = validate_corpus(read_corpus(DataConfig([str(directory)])), model.spec.validate_labels)
    assert corpus.issues == []
    return model.create_windows(sorted(corpus.train, key=lambda recording: recording.audio_path.stem))


def train_with_torchrun(data_directory, output_directory, *overrides):
    paths = [f"data.dir={data_directory}", f"output_dir={output_directory}"]
    run_python_checked("train.py", *paths, "trainer.logging_steps=1", *overrides, processes=1)
    return load_metrics(output_directory)


@pytest.mark.parametrize("model_fixture", ["vibevoice", "whisper"])
def test_mixed_corpus_gives_the_windows_of_the_clean_corpus(corpora, model_fixture, request):
    spec = create_spec(ModelConfig(path=str(request.getfixturevalue(model_fixture)), language="en"))
    model = spec.load(Placement(torch.device("cpu"), torch.float32))
    mixed_windows = build_windows(model, corpora.mixed_directory)
    clean_windows = build_windows(model, corpora.clean_directory)
    assert len(mixed_windows) == VIDEO_COUNT + WORKBOOK_COUNT + 1
    assert [window.segments for window in mixed_windows] == [window.segments for window in clean_windows]
    for actual, expected in zip(
        load_waveforms(mixed_windows, SAMPLE_RATE), load_waveforms(clean_windows, SAMPLE_RATE), strict=True
    ):
        np.testing.assert_array_equal(actual, expected)


def test_vibevoice_trains_on_the_mixed_corpus(corpora, vibevoice, tmp_path):
    metrics = train_with_torchrun(corpora.mixed_directory, tmp_path, f"model.path={vibevoice}", "data.holdout=0")
    assert metrics["history"][-1]["loss"] < metrics["history"][0]["loss"]


@pytest.mark.network
def test_whisper_tiny_improves_on_the_mixed_corpus(corpora, tmp_path):
    held_out_labels = ",".join(str(TOY_DATASET / f"test/{index:02d}.json") for index in range(HELD_OUT_COUNT))
    overrides = [*build_whisper_overrides("openai/whisper-tiny"), f"data.eval_dir=[{held_out_labels}]"]
    overrides += ["data.use_customized_context=false", "eval.report_audio=false"]
    overrides += ["trainer.per_device_train_batch_size=2", "trainer.num_train_epochs=1"]
    scores = train_with_torchrun(corpora.mixed_directory, tmp_path, *overrides)["eval"]
    assert scores["tuned"]["wer"]["rate"] < MAX_ERROR_RATIO * scores["base"]["wer"]["rate"]
