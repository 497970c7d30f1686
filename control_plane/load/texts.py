"""Unique texts of an exact length in a model's own tokens."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from control_plane.errors import HeadwayError
from control_plane.load.schedule import Prefix

NO_TOKENIZER = "its tokenizer is not at hand, so texts have about the workload's lengths"
_MAX_TOKENS_TRIED = 20_000
_MIN_WORDS = 2
# Each is one token in most vocabularies.
_COMMON_WORDS = (
    "time year people way day man thing woman life child world school state family student group country "
    "problem hand part place case week company system program question work number night point home water "
    "room mother area money story fact month book eye job word business side kind head house friend power "
    "hour game line end law car city name team idea body back face level office door health art war history"
)


@dataclass(slots=True)
class Beginning:
    """The texts that have been made from one beginning on. Those of one run grow from one root."""

    text: str = ""  # of its last block
    blocks: dict[tuple[int, int], "Beginning"] = field(default_factory=dict)
    last_opening: int | None = None


class TextMaker:
    def __init__(self, tokenizer_file: Path | None) -> None:
        """Without a tokenizer, lengths are only about right."""
        self._pieces, self._separator, self._special_tokens = _COMMON_WORDS.split(), " ", 0
        if tokenizer_file:
            self._read_words(tokenizer_file)

    def _read_words(self, tokenizer_file: Path) -> None:
        tokenizer = Tokenizer.from_file(str(tokenizer_file))
        tokens = range(min(tokenizer.get_vocab_size(), _MAX_TOKENS_TRIED))
        spellings = {text.strip() for text in tokenizer.decode_batch([[token] for token in tokens])}
        words = sorted(word for word in spellings if word.isascii() and word.isalpha())
        twice = tokenizer.encode_batch([f"{word} {word}" for word in words], add_special_tokens=False)
        # Words that are one token both at the start of a text and after a space.
        self._pieces = [word for word, encoded in zip(words, twice, strict=True) if len(encoded) == 2]
        if len(self._pieces) < _MIN_WORDS:
            # A tokenizer of bytes or characters has no words.
            self._pieces, self._separator = [word for word in words if len(word) == 1], ""
        if len(self._pieces) < _MIN_WORDS:
            raise HeadwayError(f"cannot make test texts: {tokenizer_file} has no words or letters")
        self._special_tokens = len(tokenizer.encode(""))

    def make(self, tokens: int, random: np.random.Generator) -> str:
        """Random words, so that no cache can help. The count includes the model's special tokens."""
        picks = random.integers(len(self._pieces), size=max(1, tokens - self._special_tokens))
        return self._joined(picks.tolist())

    def make_sharing(self, tokens: int, prefix: Prefix, root: Beginning, random: np.random.Generator) -> str:
        """Shares the blocks of its prefix with the other texts of this root, and is random after them."""
        # The special tokens come first, and are not written.
        left, unwritten = max(1, tokens - self._special_tokens), self._special_tokens
        beginning, parts = root, []
        for block in prefix:
            words, unwritten = max(0, block[1] - unwritten), max(0, unwritten - block[1])
            if words > left:
                break
            if block not in beginning.blocks:
                beginning.blocks[block] = Beginning(self._go_on(beginning, words, random))
            beginning, left = beginning.blocks[block], left - words
            parts.append(beginning.text)
        return self._separator.join(filter(None, [*parts, self._go_on(beginning, left, random)]))

    def _go_on(self, beginning: Beginning, words: int, random: np.random.Generator) -> str:
        if not words:
            return ""
        picks = random.integers(len(self._pieces), size=words).tolist()
        # Texts part at their very first word, for as long as there are words enough.
        if beginning.last_opening is not None:
            picks[0] = (beginning.last_opening + 1) % len(self._pieces)
        beginning.last_opening = picks[0]
        return self._joined(picks)

    def _joined(self, picks: list[int]) -> str:
        return self._separator.join([self._pieces[pick] for pick in picks])
