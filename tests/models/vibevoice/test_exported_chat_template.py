"""The chat template that a VibeVoice export provides for vLLM."""

import shutil

import jinja2
import pytest
from transformers import AutoProcessor

from asr_ft.export.exporter import export_model
from asr_ft.models.vibevoice import prompt


def test_chat_template_has_the_loop_that_vllm_detects():
    loops = jinja2.Environment().parse(prompt.CHAT_TEMPLATE).find_all(jinja2.nodes.For)
    expected = jinja2.Environment().parse("{{ message['content'] }}").find(jinja2.nodes.Getitem)
    assert expected in [loop.iter for loop in loops]


def test_chat_template_joins_text_items_with_newlines(vibevoice):
    content = [{"type": "text", "text": "Quillon"}, {"type": "audio"}, {"type": "text", "text": "Marrowgate"}]
    tokenizer = AutoProcessor.from_pretrained(vibevoice).tokenizer
    rendered = tokenizer.apply_chat_template([{"role": "user", "content": content}], tokenize=False)
    assert "extra info: Quillon\nMarrowgate\n\nPlease" in rendered


@pytest.mark.parametrize(
    ("stored", "is_retained"),
    [
        ("{% for message in messages %}{% for part in message.content %}{{ part }}{% endfor %}{% endfor %}", True),
        ("{% for message in messages %}{{ message['content'] | join }}{% endfor %}", False),
    ],
    ids=["list", "string"],
)
@pytest.mark.slow
def test_export_retains_only_a_chat_template_that_iterates(vibevoice, tmp_path, stored, is_retained):
    directory = shutil.copytree(vibevoice, tmp_path / "base")
    (directory / "chat_template.jinja").write_text(stored)
    exported = (export_model(tmp_path / "export", directory) / "chat_template.jinja").read_text()
    assert exported == (stored if is_retained else prompt.CHAT_TEMPLATE)


@pytest.mark.slow
def test_export_in_the_original_layout_has_no_chat_template(vibevoice, tmp_path):
    directory = export_model(tmp_path / "export", vibevoice, format="original")
    assert not (directory / "chat_template.jinja").exists()
    assert "chat_template" not in (directory / "tokenizer_config.json").read_text()
