"""Distinguish annotations such as `[Music]`, `(laughs)` and `<unk>` from spoken words in brackets."""

import re

import regex

# VibeVoice describes sounds with tags such as [Silence] and [Human Sounds].
_SOUND_TAG = re.compile(r"\[[A-Za-z ]+\]")
# Square brackets contain annotations by convention, so text up to this length needs no known sound word.
MAX_ANNOTATION_WORDS = 4
MAX_UNSPACED_ANNOTATION_LENGTH = 8

_BRACKETED_TEXT = re.compile(r"\[[^\[\]]*\]|\([^()]*\)|<[^<>]*>|\{[^{}]*\}|【[^【】]*】|〔[^〔〕]*〕|\*[^*]{1,40}\*")
_SOUND_WORD = re.compile(
    r"(?:laugh|cough|sigh|gasp|groan|grunt|sniff|scream|cheer|bark|beep|ring|knock|click|chirp|scoff|moan|yawn|honk"
    r"|mutter|murmur|whisper|shout|breath)(?:s|ing)?"
    r"|(?:chuckl|giggl|sneez|whistl|mumbl|inhal|exhal|rustl|sniffl)(?:es?|ing)"
    r"|(?:clap|sob|slam|hum)(?:s|[pbm]ing)?|laughter|applause|applaud(?:s|ing)|music|noises?|silence|sil|unk|inaudible"
    r"|unintelligible|indistinct|crosstalk|chatter(?:ing)?|static|singing|crying|footsteps|throat|smack|lipsmack"
    r"|vocalsound|spn|nsn|foreign|pause|musi(?:k|que)|m[úu]sica|lach(?:t|en)|gelächter|applaus[io]?|rires?|risas?|risos"
    r"|applaudissements|apla?usos|музыка|смех|аплодисменты|음악|웃음|박수|موسيقى|ضحك|تصفيق"
    r"|(?:背景)?(?:音[乐樂楽]|噪[音声聲])[声聲]?|[大苦]?笑[声聲い]?|掌[声聲]|鼓掌|拍手|咳嗽[声聲]?|[静靜]音|[叹嘆][气氣]|[听聽]不清"
)
# These modifiers occur beside a sound word in a tag, as in `(upbeat music)` and `(audience laughing)`.
_MODIFIER_WORD = re.compile(
    r"audience|crowd|people|all|both|man|woman|baby|dogs?|birds?|door|phone|bells?|horn|background|spoken|vocal|v|and"
    r"|upbeat|gentle|soft|dramatic|light|calm|bright|tense|eerie|sad|piano|rock|instrumental|loud|heavy|deep|long"
    r"|play(?:s|ing)|continues|fades|clear(?:s|ing)|speak(?:s|ing)|in|language|(?:soft|loud|deep|heavi|nervous)ly"
)
# HTML styles, special tokens such as `<|en|>` and `<SPOKEN_NOISE>`, and GigaSpeech's punctuation tags.
_MARKUP_TAG = re.compile(r"<(?:/\w+|[biu]|\|\S+\||\w+_\w+|COMMA|PERIOD|QUESTIONMARK|EXCLAMATIONPOINT|OTHER)>")
_WORD = regex.compile(r"[\p{L}\p{M}]+")
_HAN = regex.compile(r"\p{Han}")


def is_sound_description(text: str) -> bool:
    """Return whether `text` consists only of words that describe a non-speech sound."""
    words = [word for word in _WORD.findall(text.lower()) if not _MODIFIER_WORD.fullmatch(word)]
    return bool(words) and all(map(_SOUND_WORD.fullmatch, words))


def strip_annotations(text: str) -> str:
    """Remove bracketed annotations from `text`. Full-width brackets must already be in NFKC form."""
    return _BRACKETED_TEXT.sub(lambda match: " " if _is_annotation(match[0]) else match[0], strip_sound_tags(text))


def _is_annotation(bracketed_text: str) -> bool:
    if is_sound_description(bracketed_text) or _MARKUP_TAG.fullmatch(bracketed_text):
        return True
    is_short = (
        0 < len(_WORD.findall(bracketed_text)) <= MAX_ANNOTATION_WORDS
        and len(_HAN.findall(bracketed_text)) <= MAX_UNSPACED_ANNOTATION_LENGTH
    )
    return bracketed_text.startswith("[") and is_short


def strip_sound_tags(text: str) -> str:
    """Replace each tag such as `[Music]` in `text` with a space."""
    return _SOUND_TAG.sub(" ", text)
