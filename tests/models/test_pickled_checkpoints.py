"""Checkpoints whose weights are in PyTorch's pickle format."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from asr_ft import Transcriber, UserError
from asr_ft.export.exporter import export_model


def save_as_pickle(source, directory, shard_count=1):
    shutil.copytree(source, directory, ignore=shutil.ignore_patterns("model*.safetensors*"))
    tensors = {name: tensor for path in source.glob("*.safetensors") for name, tensor in load_file(path).items()}
    if shard_count == 1:
        torch.save(tensors, directory / "pytorch_model.bin")
        return directory
    weight_map = {
        name: f"pytorch_model-{index % shard_count + 1:05d}-of-{shard_count:05d}.bin"
        for index, name in enumerate(tensors)
    }
    for file_name in set(weight_map.values()):
        torch.save({name: tensors[name] for name in tensors if weight_map[name] == file_name}, directory / file_name)
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return directory


def load_weights(directory):
    return Transcriber(directory, precision="float32", device="cpu").model.module.state_dict()


@pytest.mark.parametrize("shard_count", [1, 3])
def test_transcriber_loads_pickled_whisper_weights(whisper, tmp_path, shard_count):
    directory = save_as_pickle(whisper, tmp_path / "pickled", shard_count)
    torch.testing.assert_close(load_weights(directory), load_weights(whisper), rtol=0, atol=0)


@pytest.mark.slow
def test_transcriber_loads_pickled_weights_in_the_original_layout(vibevoice, tmp_path):
    original = export_model(tmp_path / "original", vibevoice, format="original")
    directory = save_as_pickle(original, tmp_path / "pickled", shard_count=2)
    torch.testing.assert_close(load_weights(directory), load_weights(vibevoice), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["pytorch_model-00002-of-00002.bin", "pytorch_model.bin.index.json"])
def test_transcriber_reports_a_missing_shard_or_index(whisper, tmp_path, name):
    directory = save_as_pickle(whisper, tmp_path / "pickled", shard_count=2)
    (directory / name).unlink()
    with pytest.raises(UserError, match=r"is missing.*Download them again"):
        Transcriber(directory)


def test_transcriber_runs_no_code_from_a_pickle(whisper, tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    directory = save_as_pickle(whisper, tmp_path / "pickled")
    torch.save({"weight": CreatesFile()}, directory / "pytorch_model.bin")
    with pytest.raises(UserError, match="contains objects other than tensors"):
        Transcriber(directory)
    assert not (tmp_path / "created").exists()


@pytest.mark.slow
def test_export_converts_a_pickle_with_tied_weights(whisper, tmp_path):
    directory = save_as_pickle(whisper, tmp_path / "pickled")
    torch.save(load_weights(whisper), directory / "pytorch_model.bin")
    exported = load_file(export_model(tmp_path / "export", directory) / "model.safetensors")
    torch.testing.assert_close(exported, load_file(whisper / "model.safetensors"), rtol=0, atol=0)
