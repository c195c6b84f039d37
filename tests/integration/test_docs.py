"""The manual's commands parse, its links resolve, and its examples run on tiny models."""

import io
import json
import re
import shlex
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import pytest

from asr_ft.cli import main, parse_arguments
from asr_ft.config.compose import compose_jobs
from asr_ft.runtime.device import is_package_available
from tests.support.audio import generate_sine, write_encoded_audio, write_labeled_audio
from tests.support.constants import ROOT
from tests.support.mock_vad import accept_all_frames

pytestmark = pytest.mark.xdist_group("docs")

README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
ALL_PAGES = [README, ROOT / "README.zh.md", ROOT / "toy_dataset/README.md", *MANUAL_PAGES]
# The `asr-ft` arguments that each entry point implies.
ENTRY_POINT_ARGUMENTS = {"asr-ft": [], "train.py": ["train"], "infer_lora.py": ["transcribe"]}
# The examples run with these arguments appended, which select a free port and shorten synthesis.
EXTRA_ARGUMENTS = {"serve": ["--port", "0"], "synthesize": ["--inference_timesteps", "2"]}
# These examples need a running server or pretrained weights, and have their own tests.
SKIPPED_EXAMPLE_IMPORTS = ("import openai", "from faster_whisper")


def list_commands(page_path):
    """Return the `asr-ft` arguments of each command in the page at `page_path`."""
    text = page_path.read_text(encoding="utf-8").replace("\\\n", "")
    commands = []
    for line in re.findall(r"^(?:asr-ft|python|torchrun) .*", text, re.MULTILINE):
        words = shlex.split(line, comments=True)
        for entry_point, implied_arguments in ENTRY_POINT_ARGUMENTS.items():
            if entry_point in words:
                commands.append((*implied_arguments, *words[words.index(entry_point) + 1 :]))
    return commands


def read_prose(page_path):
    """Return the page at `page_path` without its code blocks, in which `#` starts a comment and not a heading."""
    return re.sub(r"```.*?```", "", page_path.read_text(encoding="utf-8"), flags=re.DOTALL)


def list_links(page_path):
    """Return the target path and the anchor, which may be empty, of each relative link in the page at `page_path`."""
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_prose(page_path))
    return [(page_path.parent / (relative_path or page_path.name), anchor) for relative_path, anchor in links]


def list_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", read_prose(page_path), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_python_examples(page_path):
    return re.findall(r"```python\n(.*?)```", page_path.read_text(encoding="utf-8"), re.DOTALL)


def format_page_id(page_path):
    return page_path.relative_to(ROOT).as_posix()


ALL_COMMANDS = sorted({command for page_path in ALL_PAGES for command in list_commands(page_path)})
# A command with --config-dir refers to a directory that the reader creates.
TRAIN_COMMANDS = [command for command in ALL_COMMANDS if command[0] == "train" and "--config-dir" not in command]


@pytest.mark.parametrize("command", ALL_COMMANDS, ids=" ".join)
def test_documented_command_parses(command):
    assert parse_arguments(command).run.__module__ == f"asr_ft.cli.{command[0]}"


@pytest.mark.parametrize("command", TRAIN_COMMANDS, ids=" ".join)
def test_documented_train_command_composes_a_valid_config(command):
    from asr_ft.training.arguments import validate_trainer_settings

    arguments = parse_arguments(command)
    for job in compose_jobs(arguments.overrides, None, arguments.multirun):
        assert validate_trainer_settings(job.config)


@pytest.mark.parametrize("page_path", ALL_PAGES, ids=format_page_id)
def test_link_targets_exist(page_path):
    assert [target_path for target_path, _ in list_links(page_path) if not target_path.exists()] == []


@pytest.mark.parametrize("page_path", ALL_PAGES, ids=format_page_id)
def test_link_anchors_exist(page_path):
    anchored_links = [(target_path, anchor) for target_path, anchor in list_links(page_path) if anchor]
    assert [anchor for target_path, anchor in anchored_links if anchor not in list_anchors(target_path)] == []


def test_readme_links_to_every_manual_page():
    assert set(MANUAL_PAGES) - {target_path for target_path, _ in list_links(README)} == set()


def test_chinese_readme_has_the_commands_of_the_english_readme():
    assert list_commands(ROOT / "README.zh.md") == list_commands(README)


@pytest.mark.parametrize("class_name", ["BytePromptBuilder", "GraniteModel", "GraniteSpec"])
def test_architecture_example_matches_the_tested_family(class_name):
    examples = list_python_examples(ROOT / "docs/architecture.md")
    (example,) = [example for example in examples if example.startswith(f"class {class_name}")]
    assert example in (ROOT / "tests/models/granite_speech.py").read_text(encoding="utf-8")


def write_example_inputs(vibevoice_path, whisper_path):
    """Write the files that the examples name to the working directory. Tiny models shadow the Hub IDs."""
    from asr_ft.testing import synthetic
    from bench import baseline_voxcpm

    shutil.copytree(whisper_path, "openai/whisper-small")
    shutil.copytree(vibevoice_path, "microsoft/VibeVoice-ASR-HF")
    baseline_voxcpm.write_model(Path("openbmb/VoxCPM2"), "toy2")
    synthetic.write_corpus(Path("calls"), [2, 3])
    write_labeled_audio(Path("voice"), "a", generate_sine(1), text="the valve")
    shutil.copytree("calls", "dialect", ignore=shutil.ignore_patterns("*.json"))
    Path("dialect/a.csv").write_text("file_name,text\n0.wav,你好\n1.wav,再见\n", encoding="utf-8")
    Path("terms.txt").write_text("Quillon")
    write_encoded_audio(Path("call.mp3"), generate_sine(6), 16_000, "libmp3lame")


def run_command(arguments):
    """Run `asr-ft` with `arguments`, and assert that it succeeds or reports only an incomplete transcript.

    VibeVoice with random weights generates no valid segments, for which `transcribe` exits with status 1.
    """
    with redirect_stderr(io.StringIO()) as stderr:
        exit_code = main(arguments)
    error_message = stderr.getvalue().partition("error: ")[2]
    is_incomplete = error_message.startswith("call.mp3: the transcript is incomplete")
    assert exit_code == 0 or (is_incomplete and "outputs/calls" in arguments), stderr.getvalue()


def run_page(page_path, skip_training=False):
    """Run the commands and Python examples of a page. Returns the model names of each server that it starts."""
    served_model_names = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "asr_ft.serving.server.run_server", lambda queue, *_: served_model_names.append(queue.model_names)
        )
        patch.setattr("signal.signal", lambda *_: None)
        for command in list_commands(page_path):
            if skip_training and command[0] == "train":
                continue
            run_command([*command, *EXTRA_ARGUMENTS.get(command[0], [])])
    for example in list_python_examples(page_path):
        if not example.startswith(SKIPPED_EXAMPLE_IMPORTS):
            exec(example, {})
    return served_model_names


@pytest.mark.slow
@pytest.mark.skipif(not is_package_available("voxcpm"), reason="needs the voxcpm package")
class TestExamples:
    """These tests share one working directory, in which the README's commands have run."""

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def readme_served_model_names(cls, vibevoice, whisper, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path_factory.mktemp("docs"))
            # `mock_speech_checks` is function-scoped, so it does not cover this fixture.
            patch.setattr("asr_ft.audio.vad.compute_speech_probabilities", accept_all_frames)
            write_example_inputs(vibevoice, whisper)
            served_model_names = run_page(README)
            Path("outputs/run").symlink_to("dialect")
            yield served_model_names

    @pytest.fixture(scope="class")
    @classmethod
    def deployment_served_model_names(cls):
        return run_page(ROOT / "docs/deployment.md")

    @pytest.fixture(scope="class")
    @classmethod
    def run_voxcpm_page(cls):
        run_page(ROOT / "docs/voxcpm.md", skip_training=True)

    @pytest.mark.parametrize("path", ["outputs/calls/adapter_model.safetensors", "dialect-ct2/model.bin", "friday.wav"])
    def test_readme_writes_output(self, path):
        assert Path(path).stat().st_size > 0

    def test_readme_sweep_ranks_both_runs(self):
        assert len(json.loads(Path("outputs/sweep/sweep.json").read_bytes())["runs"]) == 2

    def test_readme_serves_the_sweep_adapters(self, readme_served_model_names):
        assert readme_served_model_names == [["small", "large", "base"]]

    def test_inference_page_writes_subtitles(self):
        run_page(ROOT / "docs/inference.md")
        assert Path("drafts/0.srt").stat().st_size > 0

    def test_deployment_page_serves_the_named_adapter(self, deployment_served_model_names):
        assert deployment_served_model_names == [["dialect", "base"]]

    @pytest.mark.usefixtures("deployment_served_model_names")
    def test_deployment_page_writes_a_model_card(self):
        assert Path("my-model/README.md").stat().st_size > 0

    @pytest.mark.usefixtures("run_voxcpm_page")
    @pytest.mark.parametrize("path", ["voice.html", "seeded.wav"])
    def test_voxcpm_page_writes_output(self, path):
        assert Path(path).stat().st_size > 0
