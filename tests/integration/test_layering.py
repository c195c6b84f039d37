"""The import directions between the packages, and what importing them must not do."""

import ast

import pytest

from asr_ft.models.registry import SPEC_CLASS_PATHS
from tests.support.constants import ROOT
from tests.support.subprocesses import run_python_checked

SOURCE_DIRECTORY = ROOT / "src/asr_ft"
# Every package may import these.
SHARED_MODULES = {"config", "errors", "files", "progress"}
# A package may import those listed here, and everything that they may import.
DIRECT_DEPENDENCIES = {
    "config": [],
    "audio": [],
    "text": [],
    "runtime": [],
    "data": ["audio", "text"],
    "scoring": ["data", "runtime"],
    "kernels": ["runtime"],
    "adapters": ["runtime"],
    "generation": ["runtime"],
    "models": ["adapters", "data", "generation", "kernels"],
    "inference": ["models"],
    "export": ["models", "scoring"],
    "serving": ["inference"],
    "evaluation": ["inference", "scoring"],
    "training": ["evaluation"],
    "testing": ["models"],
    "cli": ["export", "serving", "training"],
}
FAMILY_PACKAGES = [path.rsplit(".", maxsplit=2)[0] for path in SPEC_CLASS_PATHS.values()]


def list_allowed_packages(package):
    return {package}.union(*map(list_allowed_packages, DIRECT_DEPENDENCIES[package]))


def list_imports(package=""):
    """Yield the dotted name of each module in `package`, with each dotted name that it imports."""
    for path in (SOURCE_DIRECTORY / package).rglob("*.py"):
        module_name = ".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((module_name, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((module_name, f"{node.module}.{alias.name}") for alias in node.names)


def list_importers(imported_package):
    return {module for module, name in list_imports() if f"{name}.".startswith(f"{imported_package}.")}


def test_every_package_has_a_layer():
    assert {path.parent.name for path in SOURCE_DIRECTORY.glob("*/__init__.py")} == set(DIRECT_DEPENDENCIES)


@pytest.mark.parametrize("package", DIRECT_DEPENDENCIES)
def test_package_imports_only_lower_layers(package):
    allowed_packages = list_allowed_packages(package) | SHARED_MODULES
    project_imports = [(module, name) for module, name in list_imports(package) if name.startswith("asr_ft.")]
    assert [(module, name) for module, name in project_imports if name.split(".")[1] not in allowed_packages] == []


@pytest.mark.parametrize("family_package", FAMILY_PACKAGES)
def test_family_is_imported_only_by_itself(family_package):
    allowed_prefixes = (f"{family_package}.", "asr_ft.testing.")
    assert [module for module in list_importers(family_package) if not module.startswith(allowed_prefixes)] == []


@pytest.mark.parametrize("library", ["hydra", "omegaconf"])
def test_hydra_is_imported_only_by_config(library):
    assert [module for module in list_importers(library) if not module.startswith("asr_ft.config.")] == []


def test_source_does_not_import_unittest():
    assert list_importers("unittest") == set()


@pytest.mark.slow
def test_model_free_modules_do_not_import_torch():
    modules = ["cli", "config.compose", "audio.vad", "data.corpus", "data.writers", "scoring.scores", "models.registry"]
    names = [f"asr_ft.{name}" for name in modules] + FAMILY_PACKAGES
    assert run_python_checked("-c", f"import sys, {', '.join(names)}; print('torch' in sys.modules)") == "False\n"


@pytest.mark.slow
def test_constructing_a_transcriber_changes_no_process_wide_setting(whisper):
    script = f"""
import csv, ctypes, os, sys, torch, peft, transformers.modeling_utils

def get_settings():
    return csv.field_size_limit(), torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()

def record_symbol(event, arguments):
    if event == "ctypes.dlsym":
        symbols.append(arguments[1])

symbols = []
sys.addaudithook(record_symbol)
previous_settings = get_settings()
import asr_ft, asr_ft.data.readers
asr_ft.Transcriber({str(whisper)!r}, device="cpu")
print(get_settings() == previous_settings, "mallopt" in symbols)
"""
    assert run_python_checked("-c", script) == "True False\n"
