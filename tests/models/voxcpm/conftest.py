"""A manifest to train the tiny VoxCPM models on."""

import json

import pytest

from tests.models.voxcpm.helpers import TEXT


@pytest.fixture(scope="module")
def manifest_path(corpus, tmp_path_factory):
    """A manifest of three clips, the second of which has a voice prompt."""
    rows = [
        {"audio": str(corpus / "0.wav"), "text": TEXT},
        {"audio": str(corpus / "1.wav"), "text": "ships", "ref_audio": str(corpus / "3.wav")},
        {"audio": str(corpus / "2.wav"), "text": "we can close"},
    ]
    path = tmp_path_factory.mktemp("manifest") / "voice.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
