"""A run with word splicing and synthetic noise resumes exactly, under the preparation version that it started with."""

import shutil

import pytest
import yaml

from tests.training.helpers import DETERMINISTIC_RUN, assert_weights_equal, build_whisper_overrides, load_stored_config

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("version", [1, 2])
def test_run_resumes_exactly_with_an_empty_cache(cli, whisper, corpus, tmp_path, monkeypatch, version):
    command = ["train", *build_whisper_overrides(whisper), *DETERMINISTIC_RUN, f"data.dir={corpus}", "data.holdout=0"]
    command += ["model.splice=0.9", "data.augment.snr_db=0", "data.augment_copies=1", "trainer.save_strategy=epoch"]
    expected_directory = tmp_path / "expected"
    with monkeypatch.context() as patch:
        patch.setattr("asr_ft.training.run_directory.PREPARATION_VERSION", version)
        cli(*command, f"output_dir={expected_directory}", f"data.cache_dir={tmp_path / 'first-cache'}")

    resumed_directory = tmp_path / "resumed"
    first_checkpoint = min(expected_directory.glob("checkpoint-*"))
    shutil.copytree(first_checkpoint, resumed_directory / first_checkpoint.name)
    stored_config = load_stored_config(expected_directory)
    if version == 1:
        del stored_config["preparation_version"]
    (resumed_directory / "config.yaml").write_text(yaml.safe_dump(stored_config))
    cli(*command, f"output_dir={resumed_directory}", f"data.cache_dir={tmp_path / 'second-cache'}")

    assert len(list(expected_directory.glob("checkpoint-*"))) == 2
    assert load_stored_config(resumed_directory)["preparation_version"] == version
    assert_weights_equal(resumed_directory, expected_directory)
