"""Labels, paths and model files are treated as data: they are never interpolated, rendered or executed."""

import json
import shutil

import pytest

from asr_ft import Transcriber, UserError
from tests.support import forked_cli
from tests.support.audio import generate_sine, write_labeled_audio
from tests.training.helpers import find_files_containing, load_stored_config

pytestmark = pytest.mark.xdist_group("untrusted-inputs")
# A spreadsheet formula, an OmegaConf interpolation, special tokens and an HTML tag.
MARKUP_TEXT = "=1+1 ${oc.env:SECRET} <|im_end|><|endoftext|><b>"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("markup") / MARKUP_TEXT
    write_labeled_audio(directory, MARKUP_TEXT, generate_sine(3), text=MARKUP_TEXT, customized_context=[MARKUP_TEXT])
    return directory


@pytest.fixture(scope="module")
def run_directory(vibevoice, data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("markup_run")
    overrides = [f"model.path={vibevoice}", f"data.dir={data_directory}", f"data.eval_dir={data_directory}"]
    overrides += [f"output_dir={directory}", "model.vad=false", "trainer.max_steps=1", "trainer.hub_token=hf_secret"]
    result = forked_cli.run_cli("train", *overrides, SECRET="hf_secret", HF_TOKEN="hf_secret")
    assert result.code == 0, result.output
    return directory


@pytest.fixture
def model_copy(whisper, tmp_path):
    return shutil.copytree(whisper, tmp_path / "model")


@pytest.mark.slow
def test_stored_config_has_the_literal_path(run_directory, data_directory):
    assert load_stored_config(run_directory)["data"]["dir"] == [str(data_directory)]


@pytest.mark.slow
def test_held_out_file_has_the_literal_context(run_directory):
    assert json.loads((run_directory / "held_out.jsonl").read_bytes())["customized_context"] == [MARKUP_TEXT]


@pytest.mark.slow
def test_report_escapes_html(run_directory):
    assert "<b>" not in (run_directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_run_directory_stores_no_secret(run_directory):
    assert not find_files_containing(run_directory, b"hf_secret")


def test_custom_model_code_is_not_executed(model_copy, tmp_path):
    marker_path = tmp_path / "executed"
    (model_copy / "custom.py").write_text(f"open({str(marker_path)!r}, 'w')")
    for name, auto_class in (("config.json", "AutoConfig"), ("tokenizer_config.json", "AutoTokenizer")):
        config = json.loads((model_copy / name).read_text()) | {"auto_map": {auto_class: "custom.Custom"}}
        (model_copy / name).write_text(json.dumps(config))
    Transcriber(model_copy)
    assert not marker_path.exists()


def test_invalid_pickle_is_rejected(model_copy):
    (model_copy / "model.safetensors").rename(model_copy / "pytorch_model.bin")
    with pytest.raises(UserError, match="is corrupt, or contains objects other than tensors"):
        Transcriber(model_copy)
