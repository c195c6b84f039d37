"""Text normalization: two spellings of the same speech score no errors, and different speech scores errors."""

from pathlib import Path

import cn2an
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asr_ft import Recording, Segment
from asr_ft.scoring.normalizers import Normalizer
from asr_ft.scoring.scores import compute_scores

ENGLISH_WORDS = st.lists(
    st.sampled_from(
        ["twenty", "five", "one", "oh", "hundred", "and", "a", "half", "point", "dollars", "minus", "7", "the", "third"]
    ),
    max_size=10,
)
MIXED_TEXT = st.text("0123 .,:%-/万千百十点一二两三五零幺陆拾年个aIıİ$()[]٣²", max_size=16)


def make_recording(*texts, context=(), speakers=None):
    speakers = speakers or [0] * len(texts)
    segments = (Segment(text, index, index + 1, speakers[index]) for index, text in enumerate(texts))
    return Recording(Path("a.wav"), tuple(segments), context)


def count_errors(reference, hypothesis, normalization="auto"):
    scores = compute_scores(
        [make_recording(reference)], [make_recording(hypothesis)], normalization, score_diarization=False
    )
    return scores.counts[0]["mer"]


@pytest.mark.parametrize("letter", ["嗯", "я", "α"])
def test_score_counts_one_error_for_one_foreign_letter(letter):
    plain_text = "they don't have the forty two pumps"
    foreign_text = f"They do not have the 42 {letter} pumps."
    assert count_errors(plain_text, foreign_text) == (1, 7)
    assert count_errors(foreign_text, plain_text) == (1, 8)


@pytest.mark.parametrize("brackets", ["()", "<>", "（）", "＜＞", "【】", "{}", "《》", "**"])
@pytest.mark.parametrize("normalization", ["english", "basic", "chinese"])
def test_score_counts_spoken_words_in_brackets(brackets, normalization):
    reference = f"the pump {brackets[0]}we like music{brackets[1]} works"
    assert count_errors(reference, "the pump works", normalization) == (3, 6)


@pytest.mark.parametrize(
    "tag",
    [
        "[Music]",
        "[BLANK_AUDIO]",
        "(laughs)",
        "(upbeat music)",
        "<unk>",
        "<SPOKEN_NOISE>",
        "（笑）",
        "【掌声】",
        "［音乐］",
        "♪",
    ],
)
@pytest.mark.parametrize("normalization", ["english", "basic", "chinese"])
def test_score_drops_sound_tags(tag, normalization):
    assert count_errors("the pump works", f"the pump {tag} works", normalization) == (0, 3)


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("in twenty fifteen", "in 2015"),
        ("a hundred and one", "101"),
        ("one point five percent", "1.50%"),
        ("point five", "0.5"),
        ("one dollar", "$1"),
        ("two dollars and fifty cents", "$2.50"),
        ("twenty euros", "20€"),
        ("two and a half million", "2,500,000"),
        ("minus five degrees", "-5°"),
        ("negative twenty dollars", "-$20"),
        ("at ten thirty", "at 10:30"),
        ("at three oh five", "at 3:05"),
        ("one two three", "1, 2, 3"),
        ("zero zero seven", "007"),
        ("five five five one two three four", "555-1234"),
        ("oh twenty five", "Oh, 25"),
        ("between one hundred and two hundred", "between 100 and 200"),
        ("the twenty first", "the 21st"),
        ("the nineteen sixties", "the 1960s"),
        ("r and d in c plus plus", "R&D in C++"),
        ("it's a naive cafe", "It’s a naïve café."),
    ],
)
def test_english_equates_written_with_spoken_forms(reference, hypothesis):
    assert count_errors(reference, hypothesis, "english").numerator == 0


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("that is the point and you know it", "that is the and you know it"),
        ("positive and negative", "plus and negative"),
        ("and a half of it", "of it"),
        ("one dollar", "one"),
        ("minus twenty dollars", "$20"),
        ("one percent", "one euro"),
        ("5 mm wide", "5 wide"),
        ("-5", "5"),
        ("2-3 days", "23 days"),
        ("1.5", "15"),
    ],
)
def test_english_distinguishes_different_speech(reference, hypothesis):
    assert count_errors(reference, hypothesis, "english").numerator > 0


@given(ENGLISH_WORDS, st.integers(0, 10))
def test_score_is_independent_of_segment_boundaries(words, boundary):
    reference = make_recording(" ".join(words[:boundary]), " ".join(words[boundary:]))
    scores = compute_scores([reference], [make_recording(" ".join(words))], "english", score_diarization=False)
    assert scores.counts[0]["wer"].numerator == 0


def test_cpwer_joins_a_number_across_segments_of_one_speaker():
    reference = make_recording("we have twenty", "yes", "five of them", speakers="aba")
    hypothesis = make_recording("we have 25 of them", "yes", speakers="xy")
    assert compute_scores([reference], [hypothesis], "english").totals["cpwer"] == (0, 6)


EQUAL_CHINESE_TEXTS = [
    ("一九九八年卖了三千台", "1998年卖了3,000台"),
    ("九八年", "98年"),
    ("两千零八年", "2008年"),
    ("二〇一五年三月四日", "2015-03-04"),
    ("两个人周二两点到", "2个人周2 2点到"),
    ("涨了百分之三点五", "涨了3.5%"),
    ("百分之百正确", "100%正确"),
    ("百分之十到二十", "10-20%"),
    ("三分之一", "1/3"),
    ("负五摄氏度", "-5℃"),
    ("零下十五度", "-15度"),
    ("廿三號", "23号"),
    ("三点零五出发", "3:05出发"),
    ("一万五", "15000"),
    ("一万五千人", "1.5万人"),
    ("十二点五亿元", "¥12.5亿"),
    ("打幺幺零", "打110"),
    ("幺三八一二三四五六七八", "138-1234-5678"),
    ("三零二房间有三百零二本书", "302房间有302本书"),
    ("四千一起算", "4000一起算"),
    ("二零 一五 年 一 一 零", "2015年110"),
    ("兩萬三千", "２３０００"),
    ("壹佰贰拾陆元", "126元"),
]


@pytest.mark.parametrize(("reference", "hypothesis"), EQUAL_CHINESE_TEXTS)
def test_chinese_equates_digits_with_a_reference_of_unchanged_length(reference, hypothesis):
    assert count_errors(reference, hypothesis) == (0, len(reference.replace(" ", "")))


@pytest.mark.parametrize(
    ("hypothesis", "reference"),
    [texts for texts in EQUAL_CHINESE_TEXTS if "302" not in texts[1] and "1998" not in texts[1]],
)
def test_chinese_equates_characters_with_a_reference_in_digits(reference, hypothesis):
    assert count_errors(f"他说{reference}", f"他说{hypothesis}").numerator == 0


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("三四个", "34个"),
        ("七八年", "七十八年"),
        ("万一下雨", "10001下雨"),
        ("千万别去", "10000000别去"),
        ("百度一下", "100度一下"),
        ("队伍在大陆", "队5在大6"),
        ("一万五", "10005"),
        ("三点五米", "35米"),
        ("百分之五十的人", "50的人"),
        ("三四百人", "700人"),
    ],
)
def test_chinese_distinguishes_unequal_numbers(reference, hypothesis):
    assert count_errors(reference, hypothesis).numerator > 0


@pytest.mark.parametrize(
    "text", ["一起十分万一千万一点", "张三和陆一鸣在五道口", "一五一十乱七八糟三三两两", "收拾队伍"]
)
def test_chinese_preserves_words_that_contain_numerals(text):
    assert Normalizer("chinese", text, text)(text) == text


@given(st.integers(0, 10**9), st.integers(0, 3))
def test_chinese_numbers_match_only_if_equal(number, difference):
    errors = count_errors(f"共{cn2an.an2cn(number)}人", f"共{number + difference}人")
    assert (errors.numerator == 0) == (difference == 0)


def test_chinese_keeps_a_partly_recognized_digit_string():
    assert count_errors("九号房的电话是三零九", "九号房的电话是山零九") == (1, 10)


def test_b_wer_normalizes_hotwords_like_the_transcripts():
    reference = make_recording("请打幺二零", context=("120",))
    assert compute_scores([reference], [make_recording("请打120")], score_diarization=False).totals["b_wer"] == (0, 3)


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [
        ("İyi akşamlar Irmak", "iyi akşamlar ırmak"),
        ("ılık su", "ILIK SU"),
        ("Ich war in İzmir", "ich war in izmir"),
        ("GROSSE STRASSE", "große Straße"),
        ("ΟΔΟΣ", "οδος"),
        ("كَتَبَ الطَّـالِبُ ٣", "كتب الطالب 3"),
        ("שָׁלוֹם עוֹלָם", "שלום עולם"),
        ("за́мок", "замок"),
        ("1.000 oder 3,50 %", "1\xa0000 oder 3.5%"),
        ("それは三十人です", "それは30人です"),
        ("they sold the 四千套 and that was it", "they sold the 4000套 and that was it"),
    ],
)
def test_score_ignores_orthographic_variants(reference, hypothesis):
    assert count_errors(reference, hypothesis).numerator == 0


@pytest.mark.parametrize(
    ("reference", "hypothesis"),
    [("sınır", "sinir"), ("काम", "कम"), ("ดี", "ด"), ("мой", "мои"), ("3,5 kg", "3 5 kg"), ("50 %", "50"), ("-5", "5")],
)
def test_basic_preserves_distinctive_characters(reference, hypothesis):
    assert count_errors(reference, hypothesis, "basic").numerator > 0


def test_english_keeps_the_vowel_signs_of_other_scripts():
    assert count_errors("it is the काम", "it is the कम") == (1, 4)


@pytest.mark.slow
@given(MIXED_TEXT | st.text(max_size=16), st.sampled_from(["english", "basic", "chinese", "auto"]))
def test_score_finds_no_error_in_an_identical_text(text, normalization):
    assert count_errors(text, text, normalization).numerator == 0


@given(MIXED_TEXT, MIXED_TEXT, st.sampled_from(["english", "basic", "chinese"]))
def test_reference_length_is_independent_of_the_hypothesis(reference, hypothesis, normalization):
    assert (
        count_errors(reference, hypothesis, normalization).denominator
        == count_errors(reference, "", normalization).denominator
    )
