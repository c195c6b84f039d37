"""The cache of an ASR base model's transcripts: what invalidates an entry, and what does not."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from asr_ft import Decoding, Recording, Segment, Transcriber
from asr_ft.audio.effects import Effects
from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.evaluation.comparison import BASE, compare_models
from asr_ft.evaluation.results import HELD_OUT, EvaluationOptions
from asr_ft.evaluation.transcript_codec import restore_transcript, serialize_transcript
from asr_ft.models.model_source import resolve_model_source
from asr_ft.models.whisper.spec import WhisperSpec

DECODING = Decoding(max_new_tokens=4)


def score_base_model(model_path, references, cache_directory, settings=None, **options):
    source = resolve_model_source(model_path, None, **{"language": "en", "precision": "float32", **(settings or {})})
    options = EvaluationOptions(**{"device": "cpu", "decoding": DECODING, **options}, cache_directory=cache_directory)
    return compare_models({BASE: source}, {HELD_OUT: references}, options).get_scores(HELD_OUT)[BASE]


def list_entries(cache_directory):
    return sorted(cache_directory.glob("base_outputs/*/*.json"))


@pytest.fixture(scope="module")
def references(corpus):
    segments = (Segment("the valve ships"),)
    return resolve_durations([Recording(corpus / f"{index}.wav", segments, context=("valve",)) for index in (0, 1)])


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def first_scores(whisper, references, cache_directory):
    return score_base_model(whisper, references, cache_directory)


@pytest.fixture
def transcribed_recordings(first_scores, monkeypatch):
    """The recordings that are transcribed after the cache has been populated."""
    transcribe_many = Transcriber.transcribe_many
    recordings = []

    def record_requests(transcriber, requests, *args):
        recordings.extend(requests)
        return transcribe_many(transcriber, requests, *args)

    monkeypatch.setattr(Transcriber, "transcribe_many", record_requests)
    return recordings


def test_codec_restores_a_transcript_from_json(references):
    segments = (Segment("你好", 0.0, 0.48, 0), Segment("ships", 0.5, 0.9, "b"), Segment("on friday"))
    hypothesis = replace(references[0], segments=segments, language="zh", flaws=("loop",), duration_s=0.9)
    assert restore_transcript(references[0], json.loads(json.dumps(serialize_transcript(hypothesis)))) == hypothesis


def test_full_cache_gives_the_same_hypotheses_without_loading_weights(
    whisper, references, cache_directory, first_scores, monkeypatch
):
    expected = Transcriber(whisper, language="en", precision="float32").transcribe_many(references, decoding=DECODING)
    monkeypatch.setattr(WhisperSpec, "load", lambda *_: pytest.fail("The weights were loaded."))
    scores = score_base_model(whisper, references, cache_directory)
    assert [pair.hypothesis for pair in scores.pairs] == expected
    assert scores.to_dict() == first_scores.to_dict()


def test_copies_of_the_model_and_the_audio_reuse_the_entries(
    whisper, references, cache_directory, transcribed_recordings, tmp_path
):
    reference = replace(references[0], audio_path=shutil.copyfile(references[0].audio_path, tmp_path / "copy.wav"))
    score_base_model(shutil.copytree(whisper, tmp_path / "model"), [reference], cache_directory, batch_size=1)
    assert transcribed_recordings == []


def test_changed_labels_and_normalizer_are_scored_from_the_entries(
    whisper, references, cache_directory, transcribed_recordings
):
    reference = replace(references[0], segments=(Segment("we can close that item"),))
    scores = score_base_model(whisper, [reference], cache_directory, normalization="none").to_dict()
    assert (scores["wer"]["length"], scores["normalization"]) == (5, "none")
    assert transcribed_recordings == []


@pytest.mark.parametrize(
    "changes",
    [
        {"context": ("friday",)},
        {"language": "de"},
        {"offset_s": 0.2, "duration_s": 0.5},
        {"effects": Effects(seed=0, gain_db=-6)},
    ],
    ids=["context", "language", "range", "effects"],
)
def test_only_the_changed_recording_is_transcribed(
    whisper, references, cache_directory, transcribed_recordings, changes
):
    changed_reference = replace(references[0], **changes)
    scores = score_base_model(whisper, [references[1], changed_reference], cache_directory)
    assert transcribed_recordings == [changed_reference]
    assert [pair.hypothesis.audio_path.name for pair in scores.pairs] == ["1.wav", "0.wav"]


def test_overwritten_audio_is_transcribed(
    whisper, corpus, references, cache_directory, transcribed_recordings, tmp_path
):
    reference = replace(references[0], audio_path=tmp_path / "clip.wav")
    for index in (0, 2):
        shutil.copyfile(corpus / f"{index}.wav", reference.audio_path)
        score_base_model(whisper, resolve_durations([reference]), cache_directory)
    assert len(transcribed_recordings) == 1


@pytest.mark.parametrize(
    "changes",
    [
        {"settings": {"language": "de"}},
        {"settings": {"precision": "bfloat16"}},
        {"settings": {"hotword_bonus": 3}},
        {"settings": {"vad": False}},
        {"decoding": replace(DECODING, num_beams=2)},
        {"use_context": False},
    ],
    ids=str,
)
def test_changed_setting_invalidates_the_entries(whisper, references, cache_directory, transcribed_recordings, changes):
    score_base_model(whisper, references[:1], cache_directory, **changes)
    assert len(transcribed_recordings) == 1


def test_changed_weights_invalidate_the_entries(whisper, references, cache_directory, transcribed_recordings, tmp_path):
    weights_path = shutil.copytree(whisper, tmp_path / "model") / "model.safetensors"
    weights = {name: tensor * 0.5 for name, tensor in load_file(weights_path).items()}
    save_file(weights, weights_path, {"format": "pt"})
    score_base_model(weights_path.parent, references, cache_directory)
    assert transcribed_recordings == references


def test_changed_tokenizer_invalidates_the_entries(
    whisper, references, cache_directory, transcribed_recordings, tmp_path
):
    config_path = shutil.copytree(whisper, tmp_path / "tokenizer") / "tokenizer_config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_bytes()) | {"add_prefix_space": True}))
    score_base_model(whisper, references, cache_directory, settings={"tokenizer": str(config_path.parent)})
    assert transcribed_recordings == references


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"3", b"{}", b'["0", {"segments": []}]'])
def test_corrupt_entry_is_recomputed(whisper, references, cache_directory, first_scores, content):
    entry_path = list_entries(cache_directory)[0]
    expected_content = entry_path.read_bytes()
    entry_path.write_bytes(content)
    assert score_base_model(whisper, references, cache_directory).to_dict() == first_scores.to_dict()
    assert entry_path.read_bytes() == expected_content


def test_unwritable_cache_only_logs_a_warning(whisper, references, first_scores, tmp_path, caplog):
    (tmp_path / "file").touch()
    assert score_base_model(whisper, references, tmp_path / "file").to_dict() == first_scores.to_dict()
    assert "are not cached" in caplog.text
