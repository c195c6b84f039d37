"""Tokenize user-provided text as ordinary text, even where it spells a special token."""

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase


class PlainTextTokenizer:
    """The vocabulary, normalizer, pre-tokenizer and decoder of `tokenizer`, without its added tokens.

    `split_special_tokens=True` is not sufficient: Whisper's timestamps are added tokens that are not marked as special.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        backend = tokenizer.backend_tokenizer
        self.tokenizer = Tokenizer(backend.model)
        self.tokenizer.normalizer = backend.normalizer
        self.tokenizer.pre_tokenizer = backend.pre_tokenizer
        self.tokenizer.decoder = backend.decoder

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def decode(self, token_ids: list[int]) -> str:
        return self.tokenizer.decode(token_ids)

    def get_token_offsets(self, text: str) -> list[int]:
        """Return the index in `text` of the first character of each token."""
        return [start for start, _ in self.tokenizer.encode(text).offsets]
