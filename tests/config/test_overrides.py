"""Escaping of command-line overrides for Hydra."""

import doctest

import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft.config import overrides
from asr_ft.config.compose import compose_config


def test_escape_override_matches_its_documented_examples():
    results = doctest.testmod(overrides)
    assert results.attempted
    assert not results.failed


@pytest.mark.parametrize(
    "name", ["我的 数据", "2024_01", "1.10", "a=b (1) #2 & it's", "[old] calls", "a,b", "no", "x\\"]
)
def test_path_override_preserves_special_characters(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = compose_config([f"data.dir={name}", f"output_dir={name}"])
    assert config.data.dir == [config.output_dir] == [str(tmp_path / name)]


@pytest.mark.slow
@given(st.text(st.characters(exclude_categories=["Cc", "Cs"], exclude_characters="$"), max_size=12))
def test_text_override_preserves_any_text(text):
    assert compose_config([f"trainer.run_name=x{text}"]).trainer["run_name"] == f"x{text}"


def test_path_list_override_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert compose_config(["data.dir=[~/粤语, ~/b c]"]).data.dir == [str(tmp_path / "粤语"), str(tmp_path / "b c")]


def test_path_list_override_may_exceed_the_file_name_limit():
    assert len(compose_config([f"data.dir=[{','.join(['calls'] * 99)}]"]).data.dir) == 99
