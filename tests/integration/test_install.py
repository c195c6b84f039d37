"""An installed copy works outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.constants import ROOT
from tests.support.subprocesses import run_python_checked

PACKAGED_PATHS = ["pyproject.toml", "README.md", "LICENSE", ".gitignore", "src", "conf", "recipes"]
pytestmark = pytest.mark.slow


def build_requirement(source, project_directory):
    """Copy the project to `project_directory`, and return its wheel or its git URL."""
    project_directory.mkdir()
    for name in PACKAGED_PATHS:
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, project_directory / name)
    if source == "wheel":
        run_python_checked("-m", "build", "--wheel", "--no-isolation", project_directory)
        return next(project_directory.glob("dist/*.whl"))
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        subprocess.run(["git", *command.split()], cwd=project_directory, check=True, capture_output=True)
    return f"git+{project_directory.as_uri()}"


@pytest.fixture
def install_project(tmp_path):
    """Return a function that installs the project in a new environment, and returns a runner for its programs."""
    environment_directory = tmp_path / "environment"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run_program(program, *arguments):
        command = [environment_directory / "bin" / program, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def install(source):
        requirement = build_requirement(source, tmp_path / "project")
        venv.create(environment_directory)
        # A .pth file shares this environment's dependencies, but not its editable install.
        site_packages = Path(sysconfig.get_path("purelib", vars={"base": environment_directory}))
        (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
        options = ["--no-deps", "--no-build-isolation", "--ignore-installed", requirement]
        run_python_checked("-m", "pip", "--python", environment_directory / "bin/python", "install", *options)
        shutil.rmtree(tmp_path / "project")
        assert run_program("python", "-c", "import asr_ft; print(asr_ft.__file__)").startswith(str(site_packages))
        return run_program

    return install


def test_installed_wheel_trains_an_adapter_that_transcribes(install_project, vibevoice, corpus, tmp_path):
    run_program = install_project("wheel")
    run_directory = run_program("asr-ft", "train", f"model.path={vibevoice}", f"data.dir={corpus}", "trainer=debug")
    assert Path(run_directory).parent == tmp_path / "outputs"
    script = (
        f"import asr_ft; print(asr_ft.Transcriber(None, {run_directory!r}).transcribe('{corpus}/0.wav').duration_s)"
    )
    assert json.loads(run_program("python", "-c", script)) == 1


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_includes_the_recipes(install_project, source):
    assert "whisper-tiny" in install_project(source)("asr-ft", "train", "recipes=demo", "--cfg", "job")
