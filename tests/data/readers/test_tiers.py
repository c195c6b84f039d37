"""Praat TextGrid and ELAN files."""

import pytest
from praatio import textgrid
from pympi.Elan import Eaf

from asr_ft import Segment, UserError
from asr_ft.data.readers import read_recordings
from tests.support.label_files import write_files

MIA_INTERVALS = [(0.4, 2.6, 'the "valve" ships')]
WEN_INTERVALS = [(2.5, 5.0, "好的")]
DIALOGUE = (Segment(MIA_INTERVALS[0][2], 0.4, 2.6, "Mia"), Segment("好的", 2.5, 5.0, "Wen"))
WORD_INTERVALS = [(0.4, 0.9, "the"), (0.9, 1.5, "valve"), (1.5, 3.0, "sil"), (3.0, 4.0, "ships")]


def write_textgrid(directory, tiers, file_format="long_textgrid"):
    grid = textgrid.Textgrid()
    for name, intervals in tiers.items():
        grid.addTier(textgrid.IntervalTier(name, intervals, 0, 5))
    grid.save(str(directory / "a.TextGrid"), file_format, includeBlankSpaces=True)
    return directory / "a.TextGrid"


def read_segments(directory):
    (recording,) = read_recordings([write_files(directory, {"a.wav": None})])
    return recording.segments


@pytest.mark.parametrize("file_format", ["long_textgrid", "short_textgrid"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_textgrid_tiers_are_speakers(file_format, encoding, tmp_path):
    path = write_textgrid(
        tmp_path, {"Wen": WEN_INTERVALS, "notes": [(0, 1, "a door")], "Mia": MIA_INTERVALS}, file_format
    )
    path.write_text(path.read_text(encoding="utf-8").strip(), encoding=encoding)
    assert read_segments(tmp_path) == DIALOGUE


def test_textgrid_builds_segments_from_the_word_tier(tmp_path):
    write_textgrid(tmp_path, {"Mia - words": WORD_INTERVALS, "Mia - phones": [(0.4, 0.5, "DH")]})
    assert read_segments(tmp_path) == (Segment("the valve", 0.4, 1.5, "Mia"), Segment("ships", 3, 4, "Mia"))


def test_textgrid_prefers_utterances_to_words(tmp_path):
    write_textgrid(tmp_path, {"words": WORD_INTERVALS, "sentence": [(0.4, 4.0, "The valve ships.")]})
    assert read_segments(tmp_path) == (Segment("The valve ships.", 0.4, 4),)


@pytest.mark.parametrize(
    ("tiers", "message"),
    [
        ({"English": MIA_INTERVALS, "French": MIA_INTERVALS}, "annotate the same times"),
        ({"phones": MIA_INTERVALS}, "none of its tiers"),
    ],
)
def test_textgrid_without_an_unambiguous_transcript_tier_is_rejected(tiers, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_recordings([write_textgrid(tmp_path, tiers)])


def test_truncated_textgrid_is_rejected(tmp_path):
    path = write_textgrid(tmp_path, {"words": WORD_INTERVALS}, "short_textgrid")
    path.write_text(path.read_text().partition('"ships"')[0])
    with pytest.raises(UserError, match="has 4 of its 6 intervals"):
        read_recordings([path])


def create_elan_document():
    document = Eaf()
    document.add_linguistic_type("association", "Symbolic_Association", timealignable=False)
    return document


def test_elan_reads_only_independent_tiers_as_participant_speech(tmp_path):
    document = create_elan_document()
    for tier_name, speaker, ((start_s, end_s, text),) in (("A", "Mia", MIA_INTERVALS), ("B", "Wen", WEN_INTERVALS)):
        document.add_tier(tier_name, part=speaker)
        document.add_annotation(tier_name, round(start_s * 1000), round(end_s * 1000), text)
    document.add_tier("English", "association", parent="B")
    document.add_ref_annotation("English", "B", 3000, "all right")
    document.to_file(tmp_path / "a.eaf")
    assert read_segments(tmp_path) == DIALOGUE


def test_elan_reads_a_transcript_below_a_reference_tier(tmp_path):
    document = create_elan_document()
    document.add_tier("ref@Mia")
    document.add_annotation("ref@Mia", 400, 2600, "story.001")
    document.add_tier("tx@Mia", "association", parent="ref@Mia")
    document.add_ref_annotation("tx@Mia", "ref@Mia", 500, MIA_INTERVALS[0][2])
    document.to_file(tmp_path / "a.eaf")
    assert read_segments(tmp_path) == DIALOGUE[:1]


@pytest.mark.parametrize(("name", "message"), [("a.eaf", "not a valid ELAN"), ("a.TextGrid", "not a valid TextGrid")])
def test_corrupt_annotation_file_is_rejected(name, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_recordings([write_files(tmp_path, {name: "hello"})])
