"""A language without a language token is trained, stored and served under a fallback language."""

from pathlib import Path

import pytest

from asr_ft import Decoding, Recording, Transcriber, UserError
from asr_ft.config.schema import ModelConfig
from asr_ft.data.corpus import Corpus
from asr_ft.data.readers import read_recordings
from asr_ft.models.registry import create_spec
from asr_ft.serving.request_queue import RequestQueue
from asr_ft.training.language_fallback import LanguageFallbacks, resolve_language_fallbacks
from tests.training.helpers import build_whisper_overrides, load_stored_config

pytestmark = pytest.mark.xdist_group("language-fallback")


def create_recordings(*languages):
    return [Recording(Path(f"{index}.wav"), language=language) for index, language in enumerate(languages)]


def get_hokkien_fallback(run_directory):
    return load_stored_config(run_directory)["borrowed_languages"]["Hokkien"]


def test_resolve_detects_only_new_unsupported_languages(whisper):
    spec = create_spec(ModelConfig(path=str(whisper), language="Hokkien"))
    corpus = Corpus(train=create_recordings(None, "de", "Hakka", "Hokkien"))
    detection_inputs = []

    def detect_language(recordings):
        detection_inputs.append(recordings)
        return "zh"

    fallbacks = resolve_language_fallbacks(spec, corpus, {"Hakka": "ja"}, detect_language)
    assert fallbacks.fallback_by_language == {"Hakka": "ja", "Hokkien": "zh"}
    assert detection_inputs == [[corpus.train[0], corpus.train[3]]]


def test_apply_to_corpus_returns_a_copy_with_fallback_languages():
    corpus = Corpus(train=create_recordings(None, "de", "Hokkien"))
    updated_corpus = LanguageFallbacks({"Hokkien": "zh"}, default_language="Hokkien").apply_to_corpus(corpus)
    assert updated_corpus.train == create_recordings("zh", "de", "zh")
    assert corpus.train == create_recordings(None, "de", "Hokkien")


@pytest.mark.parametrize(("language", "expected"), [("Chinse", "Chinese"), ("engilsh", "English")])
def test_misspelled_language_is_rejected_before_a_directory_exists(cli, whisper, corpus, language, expected, tmp_path):
    overrides = [*build_whisper_overrides(whisper), f"data.dir={corpus}", f"output_dir={tmp_path / 'run'}"]
    assert f"Did you mean {expected}?" in cli("train", *overrides, f"model.language={language}", fails=True)
    assert not (tmp_path / "run").exists()


def test_misspelled_language_is_rejected_for_a_family_without_language_tokens(cli, vibevoice, corpus, tmp_path):
    overrides = [f"model.path={vibevoice}", f"data.dir={corpus}", f"output_dir={tmp_path / 'run'}"]
    assert "Did you mean Chinese?" in cli("train", *overrides, "model.language=Chinse", fails=True)


def test_base_model_rejects_a_language_without_a_token(whisper):
    with pytest.raises(UserError, match="no token"):
        Transcriber(whisper, language="Hokkien")


@pytest.mark.slow
def test_held_out_file_has_the_language_of_each_source(cli, whisper, corpus, tmp_path):
    sources = [f"data.sources.a.dir={corpus / '2.json'}", f"data.sources.a.eval_dir={corpus / '0.json'}"]
    sources += ["data.sources.a.language=de"]
    sources += [f"data.sources.b.eval_dir={corpus / '1.json'}", "data.sources.b.language=Hokkien"]
    cli("train", *build_whisper_overrides(whisper), *sources, "trainer.max_steps=1", f"output_dir={tmp_path}")
    recordings = read_recordings([tmp_path / "held_out.jsonl"])
    assert [recording.language for recording in recordings] == ["de", get_hokkien_fallback(tmp_path)]


@pytest.mark.slow
class TestRunWithFallback:
    @pytest.fixture
    def run_directory(self, train_once, whisper, data_overrides):
        overrides = [*build_whisper_overrides(whisper), "model.language=Hokkien", "trainer.max_steps=1"]
        return train_once(*overrides, *data_overrides).directory

    @pytest.fixture
    def request_queue(self, run_directory):
        return RequestQueue(Transcriber(lora_path=run_directory), 1, 1)

    @pytest.fixture
    def recording(self, corpus):
        return Recording(corpus / "0.wav", duration_s=1.0, language="Hokkien")

    @pytest.fixture
    def evaluate_command(self, run_directory, corpus, tmp_path):
        return ["evaluate", "--lora_path", run_directory, "--data", corpus / "0.json", "--report", tmp_path / "a.html"]

    @pytest.mark.parametrize("language", [None, "Hokkien"])
    def test_transcriber_uses_the_fallback(self, run_directory, language):
        model_config = Transcriber(lora_path=run_directory, language=language).model.model_config
        assert model_config.language == get_hokkien_fallback(run_directory)

    def test_evaluate_scores_the_base_model_under_the_fallback(self, cli, evaluate_command):
        assert cli(*evaluate_command).split()[:2] == ["base", "tuned"]

    def test_evaluate_rejects_an_existing_report(self, cli, evaluate_command, tmp_path):
        (tmp_path / "a.html").touch()
        assert "not overwritten" in cli(*evaluate_command, fails=True)

    def test_server_applies_the_fallback_of_an_adapter(self, request_queue, recording, run_directory):
        *_, result = request_queue.submit("default", recording, Decoding(max_new_tokens=4)).iter_events()
        assert result.language == get_hokkien_fallback(run_directory)

    def test_server_rejects_the_language_for_the_base_model(self, request_queue, recording):
        with pytest.raises(UserError, match="no token"):
            request_queue.submit("base", recording, Decoding())
