"""Contextual biasing metrics: B-WER and U-WER (Le et al., Interspeech 2021), hotword recall and false alarms."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from asr_ft.scoring.alignment import EditOperation
from asr_ft.scoring.metrics import Ratio

type Term = tuple[str, ...]


def compute_biasing_counts(
    reference: Sequence[str], hypothesis: Sequence[str], edits: Sequence[EditOperation], terms: Collection[Term]
) -> dict[str, Ratio]:
    """Count the errors in `edits` separately for the tokens of `terms` (B-WER) and for all other tokens (U-WER).

    An insertion counts toward B-WER if the inserted token is part of a term in `hypothesis`.
    """
    reference_occurrences = _find_occurrences(reference, terms)
    hypothesis_occurrences = _find_occurrences(hypothesis, terms)
    biased_reference_indices = {index for _, span in reference_occurrences for index in span}
    biased_hypothesis_indices = {index for _, span in hypothesis_occurrences for index in span}
    errors = [edit for edit in edits if edit.is_error]
    biased_insertion_count = sum(
        edit.reference_index is None and edit.hypothesis_index in biased_hypothesis_indices for edit in errors
    )
    biased_reference_error_count = sum(edit.reference_index in biased_reference_indices for edit in errors)
    biased_error_count = biased_insertion_count + biased_reference_error_count
    error_indices = {edit.reference_index for edit in errors}
    recalled_count = sum(error_indices.isdisjoint(span) for _, span in reference_occurrences)
    distractors = set(terms) - {term for term, _ in reference_occurrences}
    false_alarms = distractors & {term for term, _ in hypothesis_occurrences}
    return {
        "b_wer": Ratio(biased_error_count, len(biased_reference_indices)),
        "u_wer": Ratio(len(errors) - biased_error_count, len(reference) - len(biased_reference_indices)),
        "hotword_recall": Ratio(recalled_count, len(reference_occurrences)),
        "false_alarms": Ratio(len(false_alarms), len(distractors)),
    }


def _find_occurrences(tokens: Sequence[str], terms: Collection[Term]) -> list[tuple[Term, range]]:
    """Return each occurrence of one of `terms` in `tokens`, with the indices that it spans.

    Both are normalized and tokenized, so no word boundary pattern is needed. Occurrences may overlap.
    """
    terms_by_first_token = defaultdict(list)
    for term in terms:
        terms_by_first_token[term[0]].append(term)
    return [
        (term, range(index, index + len(term)))
        for index, token in enumerate(tokens)
        for term in terms_by_first_token.get(token, ())
        if tuple(tokens[index : index + len(term)]) == term
    ]
