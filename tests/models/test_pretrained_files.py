"""Pretrained models in directories and on a mock hub: revisions, fingerprints and download failures."""

import os
import shutil
from types import SimpleNamespace

import peft
import pytest
import yaml
from huggingface_hub import constants, file_download, hf_api
from huggingface_hub.utils import close_session

from asr_ft.config.schema import ModelConfig, RunConfig
from asr_ft.config.serialization import serialize_config
from asr_ft.errors import UserError
from asr_ft.models import checkpoint, hub
from asr_ft.models.checkpoint import PretrainedFiles
from asr_ft.models.model_source import resolve_model_source
from tests.support.adapters import write_adapter
from tests.support.mock_hub import ModelRepository, serve_model

NAME = "owner/model"
OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """`main` points to NEW_COMMIT, and `v1` to OLD_COMMIT. The hub client has an empty cache."""
    commits = {
        OLD_COMMIT: {"config.json": b'{"version": 1}', "model.safetensors": b"old weights"},
        NEW_COMMIT: {"config.json": b'{"version": 2}', "model.safetensors": b"new weights"},
    }
    repository = ModelRepository(NAME, commits, {"main": NEW_COMMIT, "v1": OLD_COMMIT})
    with serve_model(repository) as endpoint:
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        close_session()
        yield repository
        close_session()


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "config.json").write_text("{}")
    (directory / "model.safetensors").write_bytes(b"weights")
    return directory


def compute_fingerprint(directory):
    return PretrainedFiles(str(directory)).compute_fingerprint()


@pytest.mark.parametrize("revision", ["v1", OLD_COMMIT])
def test_pretrained_files_opens_the_requested_revision(repository, revision):
    files = PretrainedFiles(NAME, revision)
    assert files.commit == OLD_COMMIT
    assert files.read_config() == {"version": 1}


def test_pretrained_files_keeps_its_commit_when_the_branch_moves(repository):
    files = PretrainedFiles(NAME)
    repository.branches["main"] = OLD_COMMIT
    assert files.fetch_weight_files()[0].read_bytes() == b"new weights"


def test_pretrained_files_follows_an_updated_branch(repository):
    PretrainedFiles(NAME)
    repository.branches["main"] = OLD_COMMIT
    assert PretrainedFiles(NAME).commit == OLD_COMMIT


def test_pretrained_files_rejects_a_revision_of_a_directory(directory):
    with pytest.raises(UserError, match=r"model.revision=v1: .* is a directory"):
        PretrainedFiles(str(directory), "v1")


@pytest.mark.parametrize(
    ("name", "revision", "expected"),
    [(NAME, "v9", "has no revision v9"), ("owner/other", None, "not a model on the hub.*HF_TOKEN")],
)
def test_pretrained_files_reports_a_missing_repository_or_revision(repository, name, revision, expected):
    with pytest.raises(UserError, match=expected):
        PretrainedFiles(name, revision)


def test_pretrained_files_uses_the_cache_when_the_server_is_unresponsive(repository, monkeypatch):
    PretrainedFiles(NAME).fetch_weight_files()
    repository.is_unresponsive = True
    monkeypatch.setattr(hub, "UPDATE_CHECK_TIMEOUT_S", 0.1)
    assert PretrainedFiles(NAME).fetch_weight_files()[0].read_bytes() == b"new weights"


def test_pretrained_files_times_out_when_the_server_is_unresponsive_with_an_empty_cache(repository, monkeypatch):
    repository.is_unresponsive = True
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    with pytest.raises(UserError, match=r"timed out.*HF_ENDPOINT"):
        PretrainedFiles(NAME)


def test_pretrained_files_reports_a_gated_repository(repository):
    repository.is_gated = True
    with pytest.raises(UserError, match=rf"gated. Request access at http://127.0.0.1:\d+/{NAME}, then set HF_TOKEN"):
        PretrainedFiles(NAME)


def test_fetch_weight_files_reports_a_truncated_download_once(repository, monkeypatch, caplog):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
    repository.truncated_files = {"model.safetensors"}
    with pytest.raises(UserError, match=r"download was interrupted .* Rerun the command"):
        PretrainedFiles(NAME).fetch_weight_files()
    assert not caplog.get_records("call")


def test_fetch_weight_files_completes_partly_cached_shards(repository):
    shards = {f"model-0000{shard_number}-of-00002.safetensors": bytes([shard_number]) for shard_number in (1, 2)}
    repository.commits[NEW_COMMIT] = {"config.json": b"{}", "model.safetensors.index.json": b"[]", **shards}
    PretrainedFiles(NAME).fetch_weight_files()[1].unlink()
    assert [path.name for path in PretrainedFiles(NAME).fetch_weight_files()] == list(shards)


def test_fetch_weight_files_downloads_no_pickle_beside_safetensors(repository):
    repository.commits[NEW_COMMIT]["pytorch_model.bin"] = b"pickle"
    PretrainedFiles(NAME).fetch_weight_files()
    assert "pytorch_model.bin" not in repository.downloaded_files


def test_fetch_weight_files_downloads_a_pickle_without_safetensors(repository):
    repository.commits[NEW_COMMIT] = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    assert [path.name for path in PretrainedFiles(NAME).fetch_weight_files()] == ["pytorch_model.bin"]


def test_compute_fingerprint_of_a_hub_model_downloads_no_weights(repository):
    assert PretrainedFiles(NAME).compute_fingerprint() == NEW_COMMIT
    assert set(repository.downloaded_files) == {"config.json"}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json", "audiovae.pth"])
def test_compute_fingerprint_changes_with_a_model_file(directory, name):
    previous = compute_fingerprint(directory)
    (directory / name).write_bytes(b"changed")
    assert compute_fingerprint(directory) != previous


def test_compute_fingerprint_is_independent_of_the_path(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    assert compute_fingerprint(copy) == compute_fingerprint(directory)


def test_compute_fingerprint_ignores_other_files(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy")
    shutil.copytree(directory, copy / "checkpoint-5")
    for name in ("README.md", "train.log", "metrics.json", "training_args.bin"):
        (copy / name).write_text("other")
    assert compute_fingerprint(copy) == compute_fingerprint(directory)


def test_compute_fingerprint_reads_a_large_file_once(directory, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_CACHED_HASH_BYTES", 0)
    expected = compute_fingerprint(directory)
    monkeypatch.delattr(checkpoint, "hash_file")
    assert compute_fingerprint(directory) == expected


def test_compute_fingerprint_detects_a_replacement_with_unchanged_metadata(directory, monkeypatch):
    monkeypatch.setattr(checkpoint, "MIN_CACHED_HASH_BYTES", 0)
    previous = compute_fingerprint(directory)
    file_stat = (directory / "model.safetensors").stat()
    replacement = directory / "replacement"
    replacement.write_bytes(b"WEIGHTS")
    os.utime(replacement, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    replacement.replace(directory / "model.safetensors")
    assert compute_fingerprint(directory) != previous


@pytest.fixture
def run_directory(repository, whisper, tmp_path):
    """The directory of a run that was trained on OLD_COMMIT of a hub model."""
    files = {path.name: path.read_bytes() for path in whisper.iterdir()}
    repository.commits = {OLD_COMMIT: files, NEW_COMMIT: files}
    write_adapter(tmp_path / "run", whisper)
    run_config = serialize_config(RunConfig(model=ModelConfig(path=NAME))) | {"model_commit": OLD_COMMIT}
    (tmp_path / "run/config.yaml").write_text(yaml.safe_dump(run_config))
    return tmp_path / "run"


@pytest.mark.parametrize("base_model", [None, NAME])
def test_resolve_model_source_defaults_to_the_commit_of_the_run(run_directory, base_model):
    assert resolve_model_source(base_model, run_directory).spec.files.commit == OLD_COMMIT


def test_resolve_model_source_prefers_an_explicit_revision(run_directory):
    assert resolve_model_source(None, run_directory, revision="main").spec.files.commit == NEW_COMMIT


def test_resolve_model_source_ignores_the_commit_of_the_run_for_another_base(run_directory, whisper):
    assert resolve_model_source(whisper, run_directory).spec.files.commit is None


def test_resolve_model_source_defaults_to_the_revision_in_an_adapter_config(run_directory):
    (run_directory / "config.yaml").unlink()
    config = peft.PeftConfig.from_pretrained(run_directory)
    config.base_model_name_or_path = NAME
    config.revision = "v1"
    config.save_pretrained(run_directory)
    assert resolve_model_source(None, run_directory).spec.files.commit == OLD_COMMIT


@pytest.mark.slow
def test_export_accepts_a_run_with_a_commit(cli, run_directory, tmp_path):
    cli("export", "--lora_path", run_directory, "--output_dir", tmp_path / "merged")
    assert (tmp_path / "merged/model.safetensors").is_file()
