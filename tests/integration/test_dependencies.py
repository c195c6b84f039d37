"""pyproject.toml declares every imported library, with a lower bound that the tests have run with."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support.constants import ROOT

# Its dependencies conflict with those of asr_ft, so the manual installs it with --no-deps.
UNDECLARED_MODULES = {"voxcpm"}
# torch 2.11 is tested on a GPU, and torch pins its triton.
# flash-attn is not in constraints.txt, because it builds only with CUDA.
UNPINNED_LOWER_BOUNDS = {"torch", "triton", "flash-attn"}


def load_requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    requirements = map(Requirement, project["dependencies"] + extras)
    return {canonicalize_name(requirement.name): requirement for requirement in requirements}


def iter_imported_modules():
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


@pytest.mark.slow
def test_every_imported_library_is_declared():
    modules = set(iter_imported_modules()) - sys.stdlib_module_names - UNDECLARED_MODULES - {"asr_ft"}
    distributions = packages_distributions()
    declared = load_requirements().keys()
    # An extra that is not installed here, such as liger_kernel, has the name of its module.
    undeclared = [name for name in modules if not declared & map(canonicalize_name, distributions.get(name, [name]))]
    assert undeclared == []


def test_lower_bounds_are_the_tested_minor_versions():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    tested_versions = dict(line.split()[0].split("==") for line in lines if "==" in line)
    for name, requirement in load_requirements().items():
        if name not in UNPINNED_LOWER_BOUNDS:
            (lower_bound,) = (Version(clause.version) for clause in requirement.specifier if clause.operator == ">=")
            assert lower_bound.release[:2] == Version(tested_versions[name]).release[:2], name
