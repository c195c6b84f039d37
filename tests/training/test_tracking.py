"""Experiment tracking with offline Weights & Biases and with TensorBoard."""

import json
import socket

import pytest

from tests.support import forked_cli
from tests.support.constants import WANDB_OFFLINE
from tests.training.helpers import build_whisper_overrides, find_files_containing, load_metrics

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tracking")]


@pytest.fixture(scope="module")
def run_directory(vibevoice, corpus, tmp_path_factory):
    """A run on two ranks with both trackers, two held-out recordings and one out-of-domain recording."""
    directory = tmp_path_factory.mktemp("tracked")
    overrides = [f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={directory}", "trainer.use_cpu=true"]
    overrides += [f"data.eval_dir=[{corpus / '0.json'},{corpus / '1.json'}]", f"eval.general_dir={corpus / '2.json'}"]
    overrides += ["trainer.report_to=[wandb,tensorboard]", "trainer.metric_for_best_model=cer", "trainer.max_steps=1"]
    forked_cli.assert_distributed_succeeds("train", *overrides, "trainer.hub_token=hf_secret", **WANDB_OFFLINE)
    return directory


@pytest.fixture(scope="module")
def tensorboard_events(run_directory):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(run_directory / "tensorboard")).Reload()


@pytest.fixture
def wandb_command(whisper, corpus):
    overrides = [f"data.dir={corpus / '0.json'}", "output_dir=run", "trainer.report_to=wandb", "trainer.max_steps=1"]
    return ["train", *build_whisper_overrides(whisper), *overrides]


@pytest.mark.parametrize(("dataset_name", "expected_count"), [("eval", 2), ("general", 1)])
def test_two_ranks_score_each_recording_once(run_directory, dataset_name, expected_count):
    assert load_metrics(run_directory)[dataset_name]["tuned"]["recordings"] == expected_count


@pytest.mark.parametrize("key", [b"eval/cer", b"tuned/headline", b"most_distractors"])
def test_wandb_run_has_key(run_directory, key):
    (record_path,) = run_directory.glob("wandb/offline-run-*/*.wandb")
    assert key in record_path.read_bytes()


def test_wandb_table_lists_the_held_out_recordings(run_directory):
    table_path = next(run_directory.glob("wandb/offline-run-*/files/media/table/*.json"))
    assert [row[0] for row in json.loads(table_path.read_bytes())["data"]] == ["0", "1"]


def test_tensorboard_has_the_final_score(run_directory, tensorboard_events):
    expected = load_metrics(run_directory)["eval"]["tuned"]["cer"]["rate"]
    assert tensorboard_events.Scalars("tuned/cer")[0].value == pytest.approx(expected)


def test_tensorboard_has_the_periodic_score(run_directory, tensorboard_events):
    expected = load_metrics(run_directory)["history"][-1]["eval_cer"]
    assert tensorboard_events.Scalars("eval/cer")[0].value == pytest.approx(expected)


@pytest.mark.parametrize("tag", ["config/text_summary", "samples/text_summary"])
def test_tensorboard_has_text(tensorboard_events, tag):
    assert tag in tensorboard_events.Tags()["tensors"]


def test_trackers_store_no_hub_token(run_directory):
    assert not find_files_containing(run_directory, b"hf_secret")


def test_resume_continues_the_same_wandb_run(wandb_command, tmp_path):
    for overrides in ([], ["trainer.max_steps=2", "trainer.resume_from_checkpoint=true"]):
        result = forked_cli.run_cli(*wandb_command, *overrides, cwd=tmp_path, **WANDB_OFFLINE)
        assert result.code == 0, result.output
    first_record, second_record = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert first_record.name == second_record.name


def test_missing_wandb_login_is_reported_without_a_traceback(wandb_command, tmp_path):
    # The test reserves this port and does not listen on it.
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        environment = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
            "WANDB_ERROR_REPORTING": "false",
            "WANDB_MODE": "online",
            "WANDB_API_KEY": "",
            "NETRC": str(tmp_path / "netrc"),
        }
        result = forked_cli.run_cli(*wandb_command, cwd=tmp_path, **environment)
    assert "wandb login" in result.get_error_message()
