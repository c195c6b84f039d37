"""Whisper checkpoints whose generation config is missing, incomplete or copied from another model."""

import json
import shutil

import pytest
from transformers import GenerationConfig, WhisperForConditionalGeneration, WhisperProcessor

from asr_ft import Transcriber, UserError
from asr_ft.audio.decode import read_audio
from asr_ft.config.schema import ModelConfig
from asr_ft.export import ct2
from asr_ft.export.exporter import export_model
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.registry import create_spec
from asr_ft.models.whisper import spec as whisper_spec
from tests.support.constants import TOY_DATASET

CLIP_PATH = TOY_DATASET / "test/00.opus"


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def link_without_generation_config(name, directory):
    files = PretrainedFiles(name)
    files.fetch_weight_files()
    for path in files.directory.iterdir():
        if path.name != "generation_config.json":
            (directory / path.name).symlink_to(path)
    return directory


@pytest.fixture
def whisper_copy(whisper, tmp_path):
    return shutil.copytree(whisper, tmp_path / "whisper")


@pytest.fixture(scope="module")
def incomplete_directory(tmp_path_factory):
    """whisper-tiny without its generation_config.json."""
    return link_without_generation_config("openai/whisper-tiny", tmp_path_factory.mktemp("incomplete"))


@pytest.fixture(scope="module")
def expected_words():
    """The first two words of the transcript of CLIP_PATH."""
    return " ".join(json.loads(CLIP_PATH.with_suffix(".json").read_text())["segments"][0]["text"].split()[:2])


@pytest.mark.network
def test_read_generation_config_reconstructs_the_published_config(incomplete_directory):
    expected = GenerationConfig.from_pretrained(PretrainedFiles("openai/whisper-tiny").directory).to_dict()
    actual = create_spec(ModelConfig(path=str(incomplete_directory))).generation_config.to_dict()
    differing_keys = {key for key in expected if actual.get(key) != expected[key]}
    assert differing_keys <= {"alignment_heads", "return_timestamps", "transformers_version"}


@pytest.mark.network
@pytest.mark.slow
def test_read_generation_config_detects_an_english_only_vocabulary(tmp_path, expected_words):
    directory = link_without_generation_config("openai/whisper-tiny.en", tmp_path)
    assert expected_words in Transcriber(directory, precision="float32").transcribe(CLIP_PATH).text


@pytest.mark.parametrize(
    ("stored", "expected"),
    [([[0, 1]], [[0, 1]]), ([[0, 1], [25, 0]], [[1, 0], [1, 1]]), ([[1, 17]], [[1, 0], [1, 1]])],
    ids=["valid", "teacher-layer", "teacher-head"],
)
def test_read_generation_config_replaces_a_teachers_alignment_heads(whisper_copy, stored, expected):
    update_json(whisper_copy / "generation_config.json", alignment_heads=stored)
    assert Transcriber(whisper_copy).model.module.generation_config.alignment_heads == expected


def test_export_has_valid_alignment_heads(whisper_copy, tmp_path):
    update_json(whisper_copy / "generation_config.json", alignment_heads=[[25, 0]], _from_model_config=True)
    directory = export_model(tmp_path / "export", whisper_copy)
    assert GenerationConfig.from_pretrained(directory).alignment_heads == [[1, 0], [1, 1]]


@pytest.mark.network
@pytest.mark.slow
def test_export_of_incomplete_checkpoint_generates_in_transformers(incomplete_directory, tmp_path, expected_words):
    directory = export_model(tmp_path / "export", incomplete_directory)
    processor = WhisperProcessor.from_pretrained(directory)
    features = processor(read_audio(CLIP_PATH, 16_000), sampling_rate=16_000, return_tensors="pt").input_features
    model = WhisperForConditionalGeneration.from_pretrained(directory, use_kernels=False)
    assert expected_words in processor.batch_decode(model.generate(features, language="en"))[0]


@pytest.mark.network
@pytest.mark.slow
def test_export_of_incomplete_checkpoint_generates_in_faster_whisper(incomplete_directory, tmp_path, expected_words):
    faster_whisper = pytest.importorskip("faster_whisper")
    model = faster_whisper.WhisperModel(
        str(export_model(tmp_path / "export", incomplete_directory, format="ct2")), "cpu"
    )
    segments, _ = model.transcribe(read_audio(CLIP_PATH, 16_000), language="en", beam_size=1)
    assert expected_words in next(iter(segments)).text


def test_export_fails_when_transformers_cannot_generate(whisper, tmp_path, monkeypatch):
    monkeypatch.setattr(whisper_spec, "GENERATION_CONFIG", "unused.json")
    with pytest.raises(UserError, match="Upstream transformers cannot generate"):
        export_model(tmp_path / "export", whisper)


@pytest.mark.network
@pytest.mark.slow
def test_ct2_convert_fails_when_ctranslate2_cannot_generate(incomplete_directory, tmp_path):
    pytest.importorskip("ctranslate2")
    with pytest.raises(UserError, match="CTranslate2 cannot generate"):
        ct2.convert_to_ct2(incomplete_directory, tmp_path / "ct2")
