"""Only runtime/compat.py uses private names of other libraries, `sys.modules` or mocks."""

import ast
from functools import cache

import pytest
from transformers import Trainer

from asr_ft.runtime.compat import OVERRIDDEN_TRAINER_METHODS
from asr_ft.training.trainer import SpeechTrainer
from tests.support.constants import ROOT

PACKAGE_DIRECTORY = ROOT / "src/asr_ft"
COMPAT_PATH = PACKAGE_DIRECTORY / "runtime/compat.py"
# These belong to the documented interfaces of NamedTuple and `os`.
DOCUMENTED_NAMES = {"_asdict", "_fields", "_replace", "_exit"}
REFLECTION_FUNCTIONS = {"getattr", "setattr", "hasattr", "delattr"}
FORBIDDEN_NAMES = ("sys.modules", "unittest.mock")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


@cache
def parse_source_files():
    paths = sorted(set(PACKAGE_DIRECTORY.rglob("*.py")) - {COMPAT_PATH})
    return {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}


def find_defined_names(tree):
    """Return the functions, classes, variables and attributes of `self` that `tree` defines."""
    names = set()
    # `self._name |= value` modifies an attribute that is defined elsewhere.
    augmented_targets = {node.target for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                names.add(name)
            case ast.Name(id=name, ctx=ast.Store()):
                names.add(name)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()) if node not in augmented_targets:
                names.add(name)
    return names


def list_qualified_names(node):
    """Return the dotted names that `node` imports, or the attribute of a variable that it accesses."""
    match node:
        case ast.Import(names=aliases):
            return [alias.name for alias in aliases]
        case ast.ImportFrom(module=module, names=aliases):
            return [f"{module}.{alias.name}" for alias in aliases]
        case ast.Attribute(value=ast.Name(id=variable), attr=attribute):
            return [f"{variable}.{attribute}"]
    return []


def list_used_names(node):
    """Return the attribute, keyword and module names that `node` uses."""
    match node:
        case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return [name]
        case ast.Call(func=ast.Name(id=function), args=[_, ast.Constant(value=str(name)), *_]):
            return [name] if function in REFLECTION_FUNCTIONS else []
    return [name for qualified_name in list_qualified_names(node) for name in qualified_name.split(".")]


def find_violations(tree, defined_names):
    """Return the line number and the name of each use of a forbidden name, or of a private one that is not defined."""
    allowed_names = defined_names | DOCUMENTED_NAMES
    violations = []
    for node in ast.walk(tree):
        names = [name for name in list_used_names(node) if is_private(name) and name not in allowed_names]
        names += [name for name in list_qualified_names(node) if name.startswith(FORBIDDEN_NAMES)]
        violations += [(node.lineno, name) for name in names]
    return violations


def test_source_uses_private_upstream_apis_only_in_compat():
    trees = parse_source_files()
    defined_names = {name for tree in trees.values() for name in find_defined_names(tree)}
    violations = [
        f"{path.relative_to(ROOT)}:{line_number}: {name}"
        for path, tree in trees.items()
        for line_number, name in find_violations(tree, defined_names)
    ]
    assert violations == []


def test_speech_trainer_overrides_exactly_the_listed_private_methods():
    project_classes = [cls for cls in SpeechTrainer.__mro__ if cls.__module__.startswith("asr_ft.")]
    private_names = {name for cls in project_classes for name in vars(cls) if is_private(name)}
    assert {name for name in private_names if hasattr(Trainer, name)} == set(OVERRIDDEN_TRAINER_METHODS)


@pytest.mark.parametrize(
    "source_code",
    [
        "config._attn_implementation = 'sdpa'",
        "self._modules |= children",
        "getattr(trainer, '_initial_global_step')",
        "Processor(_detect=True)",
        "from torch._dynamo import reset",
        "from torch import _C",
        "sys.modules['kernels'] = None",
        "from sys import modules",
        "from unittest.mock import patch",
        "from unittest import mock",
    ],
)
def test_find_violations_detects_a_private_or_forbidden_name(source_code):
    tree = ast.parse(source_code)
    assert len(find_violations(tree, find_defined_names(tree))) == 1
