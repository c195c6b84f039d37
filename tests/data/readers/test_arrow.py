"""Parquet files and datasets on the Hugging Face hub."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from asr_ft.data.audio_metadata import resolve_durations
from asr_ft.data.readers import find_splits
from tests.support.constants import TOY_DATASET
from tests.support.label_files import list_texts, write_files
from tests.support.mock_hub import serve_mock_dataset
from tests.support.subprocesses import run_python


def encode_parquet(*texts):
    audio = {"bytes": (TOY_DATASET / "test/00.opus").read_bytes(), "path": "../x/clip.opus"}
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([{"audio": audio, "sentence": text, "id": 7} for text in texts]), sink)
    return sink.getvalue().to_pybytes()


PARQUET_FILES = {
    "data/train-00000-of-00001.parquet": encode_parquet("NA", "007"),
    "data/test-00000-of-00001.parquet": encode_parquet("held out"),
}


@pytest.fixture
def parquet_splits(tmp_path):
    return find_splits(write_files(tmp_path / "dataset", PARQUET_FILES), cache_dir=str(tmp_path / "cache"))


@pytest.fixture
def run_hub_check(tmp_path):
    """Run `asr-ft check` against a local mock hub that serves PARQUET_FILES as someone/calls."""
    with serve_mock_dataset("someone/calls", PARQUET_FILES) as endpoint:
        environment = os.environ | {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "no_proxy": "127.0.0.1",
        }
        yield lambda *locations: run_python(
            "-m", "asr_ft", "check", *locations, "--json", env=environment, cwd=tmp_path
        )


def test_parquet_shard_names_define_the_splits(parquet_splits):
    assert list_texts(parquet_splits.load_train_split()) == ["NA", "007"]
    assert list_texts(parquet_splits.load_eval_split()) == ["held out"]


def test_parquet_audio_is_extracted_into_the_cache(parquet_splits, tmp_path):
    (recording,) = resolve_durations(parquet_splits.load_eval_split().recordings)
    assert recording.audio_path.resolve().is_relative_to(tmp_path / "cache")
    assert recording.known_duration_s > 1


@pytest.mark.slow
def test_hub_dataset_is_downloaded_by_its_id(run_hub_check):
    summary = json.loads(run_hub_check("someone/calls", "someone/calls::test").stdout)
    assert summary["train"]["recordings"] == 3
    assert summary["held_out"]["recordings"] == 1


@pytest.mark.slow
def test_hub_dataset_with_an_unknown_id_is_rejected(run_hub_check):
    expected = "error: someone/else: no such file or directory, and loading it from the Hugging Face hub failed"
    assert run_hub_check("someone/else").stderr.startswith(expected)
