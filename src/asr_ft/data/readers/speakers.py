"""Separate speaker names, as in `Mia Chen: hello`, from the speech that follows them.

`Mia: hello` and `Note: hello` have the same syntax, so the names are inferred from all lines of a file.
"""

import re
from collections import Counter
from collections.abc import Sequence

from asr_ft.text.scripts import UNSPACED_SCRIPT_PATTERN

# A colon between digits belongs to a time or a ratio.
_PREFIX = re.compile(
    r"(?:>>|[-–])?\s*(?P<name>[^\s:：\d][^:：!?。，;\"“]{0,47}?)\s*(?::(?:\s+|$|(?=[^\0-\x7f]))|：\s*)"
)
_BRACKETED_GENERIC_SPEAKER = re.compile(r"[\[(](?P<name>speaker[ _]?\w{1,2})[\])]\s+", re.IGNORECASE)
# `asr-ft transcribe` writes `Speaker <id>: ` for any ID.
_GENERIC_SPEAKER = re.compile(r"Speaker \S+|(?i:speaker|spk|说话人|說話人|发言人|發言人)[ _-]?\d+")
_NAME_PARTICLES = {"de", "del", "da", "di", "du", "van", "von", "der", "den", "la", "le", "al", "el", "bin", "y"}
_DISCOURSE_WORDS = frozenset(
    """
    note notes warning caution attention important reminder remember tip hint example step chapter part section rule
    lesson number question answer problem solution result summary conclusion update breaking news subject title first
    second third next finally one two three fact quote look listen okay ok so well yes no again today tomorrow dear
    said says say asked asks is are was this that following follows ps
    注意 提示 警告 例如 比如 备注 问题 答案 总结 第一 第二 第三 首先 其次 最后
    """.split()  # noqa: SIM905
)
_CHINESE_VERB_ENDINGS = ("说", "說", "道", "问", "問", "是", "如下")


def normalize_speaker(name: str) -> str:
    return name.strip().strip("[]").removeprefix("Speaker ")


def is_generic_speaker(name: str) -> bool:
    """Return whether `name` is an anonymous speaker label such as `Speaker 1` or `SPEAKER_00`."""
    return bool(_GENERIC_SPEAKER.fullmatch(name.strip("[]")))


def is_personal_name(name: str) -> bool:
    """Return whether `name` is up to four capitalized words, or a short word of a script without case."""
    words = re.sub(r"\s*[(（].*[)）]$|[\[\],]", "", name).split()
    if not 0 < len(words) <= 4 or _is_discourse_marker(name):
        return False
    if UNSPACED_SCRIPT_PATTERN.match(words[0]):
        return len(words) <= 2 and len("".join(words)) <= 4
    return not words[0][0].islower() and all(_is_name_word(word) for word in words)


def _is_name_word(word: str) -> bool:
    return word in _NAME_PARTICLES or (word[0].isalnum() and not word[0].islower())


def _is_discourse_marker(name: str) -> bool:
    words = name.lower().split()
    return words[0] in _DISCOURSE_WORDS or words[-1] in _DISCOURSE_WORDS or name.endswith(_CHINESE_VERB_ENDINGS)


def _match_prefix(line: str) -> re.Match[str] | None:
    return _BRACKETED_GENERIC_SPEAKER.match(line) or _PREFIX.match(line)


def find_speaker_names(blocks: Sequence[Sequence[str]]) -> set[str]:
    """Return the prefixes that are speaker names, given the lines of each cue or paragraph of one file."""
    blocks = [lines for lines in blocks if lines]
    prefix_counts = Counter(match["name"] for lines in blocks for line in lines if (match := _match_prefix(line)))
    if not prefix_counts:
        return set()
    names = {name for name in prefix_counts if is_generic_speaker(name) or is_personal_name(name)}
    leading_prefixes = [match["name"] if (match := _match_prefix(lines[0])) else None for lines in blocks]
    recurring_names = {name for name in names if prefix_counts[name] > 1}
    # Meeting software prefixes every cue with a display name, which is arbitrary text.
    if len(blocks) >= 3 and leading_prefixes.count(None) <= 0.2 * len(blocks):
        display_names = {
            name for name in leading_prefixes if name and not _is_discourse_marker(name) and len(name.split()) <= 5
        }
        if any(prefix_counts[name] > 1 for name in display_names):
            return names | display_names
    is_every_block_named = all(name in names for name in leading_prefixes) and (
        prefix_counts.total() > 1 or " " in str(leading_prefixes[0])
    )
    is_frequent = len(names) > 1 and sum(prefix_counts[name] for name in names) >= len(blocks) / 4
    is_dialogue = len(recurring_names) > 1 or (leading_prefixes[0] in names and (is_frequent or bool(recurring_names)))
    if is_every_block_named or is_dialogue:
        return names
    # Closed captions write speaker names in uppercase.
    uppercase_names = {name for name in names if name.isupper()}
    has_lowercase = any(not line.isupper() for lines in blocks for line in lines)
    generic_names = set(filter(is_generic_speaker, names))
    if has_lowercase and sum(prefix_counts[name] for name in uppercase_names) > 1:
        return generic_names | uppercase_names
    return generic_names


def split_turns(lines: Sequence[str], speaker_names: set[str]) -> list[tuple[str | None, list[str]]]:
    """Group `lines` into turns, each with its speaker and its lines without the prefix."""
    turns: list[tuple[str | None, list[str]]] = []
    for line in lines:
        match = _match_prefix(line) if speaker_names else None
        if match and match["name"] in speaker_names:
            turns.append((normalize_speaker(match["name"]), [line[match.end() :]]))
        elif turns:
            turns[-1][1].append(line)
        else:
            turns.append((None, [line]))
    return turns
