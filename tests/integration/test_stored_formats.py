"""Directories that released versions wrote must open, resume and export. See tests/fixtures/format_1/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

from asr_ft.config.compose import compose_config
from asr_ft.training.run import run_training
from tests.support.constants import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.network]
FORMAT_1 = ROOT / "tests/fixtures/format_1"
TRAIN_OVERRIDES = [
    "model=whisper",
    "model.path=openai/whisper-tiny",
    "model.language=en",
    "model.precision=float32",
    "lora.r=1",
    "lora.target_modules=[q_proj]",
    "data.dir=data/train",
    "data.eval_dir=data/test",
    "data.augment.noise_dir=data/noise",
    "data.eval_augment.noise_dir=data/noise",
    "eval.report_audio=false",
    "trainer.use_cpu=true",
    "trainer.per_device_train_batch_size=2",
    "trainer.num_train_epochs=2",
    "trainer.logging_steps=1",
    "trainer.save_total_limit=1",
]
TRANSCRIBE_COMMAND = ["transcribe", "--lora_path", "finished_run", "--audio_dir", "data/test", "--format", "srt"]
TRANSCRIBE_COMMAND += ["--precision", "float32", "--output_dir", "transcripts"]


@pytest.fixture
def format_1_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))


@pytest.mark.usefixtures("format_1_copy")
class TestFormat1:
    def test_finished_run_is_reported_without_recomputation(self, cli):
        output = cli("train", *TRAIN_OVERRIDES, "output_dir=finished_run")
        assert "6.67% (2/30)" in output
        assert Path("finished_run/metrics.json").read_bytes() == (FORMAT_1 / "finished_run/metrics.json").read_bytes()

    def test_finished_sweep_job_is_scored_again_without_training(self):
        config = compose_config([*TRAIN_OVERRIDES, "output_dir=finished_run"])
        stored_metrics = json.loads(Path("finished_run/metrics.json").read_bytes())
        stored_metrics["eval"]["tuned"]["wer"]["rate"] = 9.0
        Path("finished_run/metrics.json").write_text(json.dumps(stored_metrics))
        metrics = run_training(config, is_sweep_job=True).metrics
        assert metrics["eval"]["tuned"]["wer"]["rate"] < 1
        assert metrics["history"] == stored_metrics["history"]

    def test_incomplete_transcript_does_not_fail_the_rerun(self, cli):
        record_path = Path("transcripts/.asr_ft/04.srt.made")
        record_path.write_text(record_path.read_text().replace('"flaws": []', '"flaws": ["incomplete"]'))
        assert cli(*TRANSCRIBE_COMMAND, "--context_info", "Quillon") == ""

    def test_migrated_run_opens_again(self, cli):
        first_output = cli("train", *TRAIN_OVERRIDES, "output_dir=finished_run")
        assert yaml.safe_load(Path("finished_run/config.yaml").read_bytes())["format_version"] == 2
        assert cli("train", *TRAIN_OVERRIDES, "output_dir=finished_run") == first_output

    def test_interrupted_run_resumes_to_the_released_weights(self, cli):
        Path("outputs").mkdir()
        run_directory = Path("interrupted_run").rename("outputs/whisper-20270101-000000")
        cli("train", *TRAIN_OVERRIDES)
        assert "Resuming from" in (run_directory / "train.log").read_text()
        expected = load_file("finished_run/adapter_model.safetensors")
        # The last step moves the weights by about 1e-4.
        torch.testing.assert_close(load_file(run_directory / "adapter_model.safetensors"), expected, atol=1e-5, rtol=0)

    def test_run_with_a_changed_label_is_rejected(self, cli):
        label_path = Path("data/train/00.json")
        label_path.write_text(label_path.read_text().replace("two crates", "ten crates"))
        assert "fingerprint.data" in cli("train", *TRAIN_OVERRIDES, "output_dir=interrupted_run", fails=True)

    def test_run_with_a_moved_split_boundary_is_rejected(self, cli):
        held_out_path = Path("interrupted_run/held_out.jsonl")
        held_out_path.write_text(held_out_path.read_text().splitlines()[-1])
        assert "fingerprint.data" in cli("train", *TRAIN_OVERRIDES, "output_dir=interrupted_run", fails=True)

    @pytest.mark.parametrize("lora_path", ["finished_run", "interrupted_run/checkpoint-3"])
    def test_adapter_exports(self, cli, lora_path):
        cli("export", "--lora_path", lora_path, "--output_dir", "merged")
        output = cli("transcribe", "--base_model", "merged", "--audio_file", "data/test/04.opus")
        assert "invoice" in output

    def test_transcript_directory_is_completed(self, cli):
        Path("transcripts/04.srt").unlink()
        assert cli(*TRANSCRIBE_COMMAND, "--context_info", "Quillon") == "transcripts/04.srt\n"
        assert Path("transcripts/08.srt").read_bytes() == (FORMAT_1 / "transcripts/08.srt").read_bytes()

    def test_transcript_directory_rejects_other_settings(self, cli):
        assert "context differs" in cli(*TRANSCRIBE_COMMAND, "--context_info", "Brynmoor", fails=True)

    def test_transcript_record_from_a_later_format_is_rejected(self, cli):
        Path("transcripts/.asr_ft/04.srt.made").write_text(json.dumps({"format_version": 99}))
        assert "Upgrade" in cli(*TRANSCRIBE_COMMAND, fails=True)
