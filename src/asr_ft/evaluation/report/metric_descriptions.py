"""The full name and the definition of each metric, for readers of a report who do not know the abbreviations."""

from typing import NamedTuple


class MetricDescription(NamedTuple):
    name: str
    definition: str


METRIC_DESCRIPTIONS = {
    "wer": MetricDescription("Word error rate (WER)", "Substituted, deleted and inserted words per reference word."),
    "mer": MetricDescription(
        "Mixed error rate", "Errors per character in scripts without spaces, such as Chinese, and per word in others."
    ),
    "cer": MetricDescription("Character error rate (CER)", "Errors per reference character, without spaces."),
    "cpwer": MetricDescription(
        "Concatenated minimum-permutation WER (cpWER)", "A word that is assigned to the wrong speaker is also an error."
    ),
    "tcpwer": MetricDescription(
        "Time-constrained cpWER (tcpWER)", "A word that is more than 5 s from its reference time is also an error."
    ),
    "der": MetricDescription(
        "Diarization error rate (DER)", "Missed, false and wrongly assigned speech per second of reference speech."
    ),
    "b_wer": MetricDescription("Biased word error rate (B-WER)", "The error rate on the words of listed hotwords."),
    "u_wer": MetricDescription("Unbiased word error rate (U-WER)", "The error rate on words outside the hotwords."),
    "hotword_recall": MetricDescription(
        "Hotword recall", "Spoken hotwords that are transcribed entirely correctly. Higher is better."
    ),
    "false_alarms": MetricDescription("Hotword false alarms", "Listed hotwords that are transcribed but not spoken."),
    "silence": MetricDescription(
        "Text on silence", "Wordless recordings, and pauses of 5 s or more, for which text was hallucinated."
    ),
    "overlap_wer": MetricDescription("WER in overlap", "The error rate on words spoken during overlapped speech."),
    "overlap_f1": MetricDescription(
        "Overlap F1 score", "The harmonic mean of precision and recall in detecting overlap. Higher is better."
    ),
    "broken": MetricDescription("Looping or broken", "Outputs that have a repetition loop or cannot be parsed."),
    "loss": MetricDescription("Held-out loss", "The training objective, computed on the held-out set."),
}
