"""Unique texts of an exact length in a model's own tokens."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from control_plane.errors import HeadwayError

NO_TOKENIZER = "its tokenizer is not at hand, so texts have about the workload's lengths"
_MOST_TOKENS_TRIED = 20_000
_FEWEST_WORDS = 2
# Each is one token in most vocabularies.
_COMMON_WORDS = (
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work number night point home water "
    "room mother area money story fact month book eye job word business side kind head house friend power "
    "hour game line end law car city name team idea body back face level office door health art war history"
)


class TextMaker:
    def __init__(self, tokenizer_file: Path | None) -> None:
        """Without a tokenizer, lengths are only about right."""
        self._pieces, self._separator, self._special_tokens = _COMMON_WORDS.split(), " ", 0
        if tokenizer_file:
            self._read_words(tokenizer_file)

    def _read_words(self, tokenizer_file: Path) -> None:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokens = range(min(tokenizer.get_vocab_size(), _MOST_TOKENS_TRIED))
        spellings = {text.strip() for text in tokenizer.decode_batch([[token] for token in tokens])}
        words = sorted(word for word in spellings if word.isascii() and word.isalpha())
        twice = tokenizer.encode_batch([f"{word} {word}" for word in words], add_special_tokens=False)
        # Words that are one token both at the start of a text and after a space.
        self._pieces = [word for word, encoded in zip(words, twice, strict=True) if len(encoded) == 2]
        if len(self._pieces) < _FEWEST_WORDS:
            # A tokenizer of bytes or characters has no words.
            self._pieces, self._separator = [word for word in words if len(word) == 1], ""
        if len(self._pieces) < _FEWEST_WORDS:
            raise HeadwayError(f"cannot make test texts: {tokenizer_file} has no words or letters")
        self._special_tokens = len(tokenizer.encode(""))

    def make(self, tokens: int, random: np.random.Generator) -> str:
        """Random words, so that no cache can help. The count includes the model's special tokens."""
        picks = random.integers(len(self._pieces), size=max(1, tokens - self._special_tokens))
        return self._separator.join([self._pieces[pick] for pick in picks.tolist()])
