"""A trace's `hash_ids`: an id for each block of a prompt, which shows what prompts have in common."""

import hashlib
import re
from array import array
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from control_plane.spec.trace_columns import Table

# No file says its block size. Mooncake's and Bailian's come first, to win a tie.
_BLOCK_TOKENS = (512, 16, 32, 64, 128, 256, 1024, 2048, 4096, 8, 4, 2, 1)
_MIN_FITTING_SHARE = 0.9
_ID = re.compile(r"-?[\w.]+")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]{1,19})(?:\.0*)?")


@dataclass(frozen=True, eq=False)
class Blocks:
    """Each request's ids are a span of one array."""

    ids: NDArray[np.int64]
    starts: NDArray[np.int64]
    counts: NDArray[np.int64]
    # Of each block, after scaling.
    tokens: float

    def of_rows(self, rows: NDArray[np.int64]) -> "Blocks":
        return replace(self, starts=self.starts[rows], counts=self.counts[rows])

    def ids_of(self, row: int) -> list[int]:
        return list(self.ids[self.starts[row] :][: self.counts[row]].tolist())

    @property
    def fingerprint(self) -> bytes:
        digest = hashlib.sha256(repr(self.tokens).encode())
        for column in (self.ids, self.starts, self.counts):
            digest.update(column.tobytes())
        return digest.digest()


def packed(cell: object) -> object:
    """A list of numbers in a fifth of the memory; anything else as it is."""
    try:
        return array("q", cell) if type(cell) is list else cell
    except (TypeError, OverflowError):
        return cell


def read_blocks(table: Table, prompts: NDArray[np.float64] | None, length_scale: float) -> Blocks | None:
    """`prompts` are the lengths as written."""
    if "blocks" not in table.columns:
        return None
    if prompts is None:
        table.notes.append("hash_ids were not read, since the prompt lengths are not the trace's")
        return None
    ids, ends = array("q"), array("q")
    for row, cell in enumerate(table.columns["blocks"].cells):
        ids.extend(cell if type(cell) is array else _written_ids(table, row))
        ends.append(len(ids))
    if not ids:
        return None
    counts = np.diff(ends, prepend=0)
    if (tokens := _block_tokens(prompts[counts > 0], counts[counts > 0])) is None:
        table.notes.append(
            "hash_ids were not read, so no prompts share a prefix: "
            "give each prompt an id for every block of one size, such as 512 or 16 tokens"
        )
        return None
    table.notes.append(f"took each of the hash_ids to be a block of {tokens:,} tokens, as the lengths show")
    return Blocks(
        np.frombuffer(ids, np.int64), np.asarray(ends) - counts, counts, float(tokens * length_scale)
    )


def _written_ids(table: Table, row: int) -> list[int]:
    cell = table.columns["blocks"].cells[row]
    if isinstance(cell, str):
        cell = _ID.findall(cell)
    elif not isinstance(cell, list):
        cell = [] if cell is None else [cell]
    if not all(type(each) in (int, str) or (type(each) is float and each.is_integer()) for each in cell):
        raise table.refusal("blocks", row, "holds what is not an id; write whole numbers, such as [0, 1, 2]")
    return [_number(str(each)) for each in cell]


def _number(written: str) -> int:
    """An id may be a hash itself, in hexadecimal or of more than 63 bits."""
    if (whole := _WHOLE_NUMBER.fullmatch(written)) and -(2**63) <= (number := int(whole[1])) < 2**63:
        return number
    return int.from_bytes(hashlib.sha256(written.encode(errors="replace")).digest()[:8], signed=True)


def _block_tokens(prompts: NDArray[np.float64], counts: NDArray[np.int64]) -> int | None:
    """A prompt's last block, which is not full, may have an id or not."""
    fitting = {tokens: float((np.abs(prompts / tokens - counts) < 1).mean()) for tokens in _BLOCK_TOKENS}
    best = max(fitting, key=fitting.__getitem__)
    return best if fitting[best] >= _MIN_FITTING_SHARE else None
