"""A column's numbers, with its decimal mark decided once for all its cells."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from control_plane.spec.trace_columns import Table

Numbers = NDArray[np.float64]

_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping} ']\d{{3}})+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
        r"(?:[eE][-+]?\d+)?"
    )
    for mark, decimal, grouping in (("point", ".", ","), ("comma", ",", "."))
}
_TO_PYTHON = {"point": str.maketrans("", "", ", '"), "comma": str.maketrans(",", ".", ". '")}
_COULD_BE_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")


@dataclass(frozen=True)
class Counts:
    values: Numbers
    # What the column shows of the file's decimal mark, if anything.
    decimal_mark: str | None


def tidy(cell: object) -> str:
    """Without padding, look-alike characters, or the apostrophe that tells a spreadsheet it is text."""
    text = "" if cell is None else str(cell)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("−", "-").replace("’", "'")
    return text.strip().removeprefix("'")


def is_number(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in _PATTERNS.values())


def first_row(wrong: NDArray[np.bool_]) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None


def readings(table: Table, role: str, mark: str | None, unit: str = "") -> dict[str, Numbers]:
    """The column's values under each decimal mark that fits all its cells. `unit` may follow a number."""
    found = _plain_reading(table, role, mark) or _spelled_readings(table, role, mark, unit)
    for values in found.values():
        if (row := first_row(~np.isfinite(values))) is not None:
            raise table.refusal(role, row, "is not a number; correct or remove that row")
    return found


def _plain_reading(table: Table, role: str, mark: str | None) -> dict[str, Numbers]:
    """The quick way, for numbers that Python reads and that can mean nothing else."""
    cells = table.columns[role].cells
    kinds = set(map(type, cells))
    if kinds == {str}:
        pointed = [cell for cell in cells if "." in cell]
        if pointed and (mark == "comma" or all(map(_COULD_BE_GROUPED.fullmatch, pointed))):
            return {}
    elif not kinds <= {int, float}:
        return {}
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except (ValueError, OverflowError):
        return {}
    return {"point": values} if kinds == {str} and pointed else {"point": values, "comma": values}


def _spelled_readings(table: Table, role: str, mark: str | None, unit: str) -> dict[str, Numbers]:
    texts = list(map(tidy, table.columns[role].cells))
    if unit:
        suffix = re.compile(rf"(?<=\d) ?(?:{unit})$", re.IGNORECASE)
        texts = [suffix.sub("", text) if text[-1:].isalpha() else text for text in texts]
    distinct = dict.fromkeys(texts)
    found = {}
    misfits = []
    for each in [mark] if mark else _PATTERNS:
        fits, to_python = _PATTERNS[each].fullmatch, _TO_PYTHON[each]
        if (misfit := next((text for text in distinct if not fits(text)), None)) is not None:
            misfits.append(texts.index(misfit))
            continue
        values = {text: float(text.translate(to_python)) for text in distinct}
        found[each] = np.fromiter(map(values.__getitem__, texts), np.float64, len(texts))
    if found:
        return found
    row = max(misfits)
    if not is_number(texts[row]):
        raise table.refusal(role, row, "is not a number; correct or remove that row")
    against = f"--decimal-mark {mark}" if mark else "the rows above it"
    raise table.refusal(role, row, f"does not agree with {against} on the decimal mark; write them alike")


def ambiguity(table: Table, role: str, found: dict[str, Numbers]) -> Exception:
    row = first_row(found["point"] != found["comma"]) or 0
    return table.refusal(
        role,
        row,
        f"could be {found['point'][row]:g} or {found['comma'][row]:g}; "
        "give --decimal-mark point for the first, or comma for the second",
    )


def read_counts(table: Table, role: str, mark: str | None) -> Counts:
    found = readings(table, role, mark, "tokens?")
    if len(found) == 2 and np.array_equal(found["point"], found["comma"]):
        counts = Counts(found["point"], None)
    else:
        # Tokens come whole, so 1,234 and 1.234 are both over a thousand. Only 1,000 stays in doubt.
        whole = [each for each, values in found.items() if not (values % 1).any()] or list(found)
        if len(found) == len(whole) == 2:
            whole = [_mark_of_round_thousands(table, role, found)]
        counts = Counts(found[whole[0]], whole[0])
        if len(found) == 2 and counts.values.sum() > min(values.sum() for values in found.values()):
            example = table.columns[role].cells[int((found["point"] != found["comma"]).argmax())]
            table.notes.append(f"read counts like {tidy(example)} as thousands")
    if (row := first_row((counts.values < 0) | (counts.values % 1 != 0))) is not None:
        raise table.refusal(role, row, "should be a whole number, 0 or more; correct or remove that row")
    return counts


def _mark_of_round_thousands(table: Table, role: str, found: dict[str, Numbers]) -> str:
    # A format with three decimals would have given them to every cell.
    if (found["point"] == found["comma"]).any():
        return max(found, key=lambda mark: found[mark].sum())
    if table.separator == ",":
        return "point"
    raise ambiguity(table, role, found)
