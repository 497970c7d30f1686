"""A trace's cells as text in a DuckDB table, and the ways to check them and to read them as numbers."""

import re
from dataclasses import dataclass, field
from typing import Any

from duckdb import DuckDBPyConnection
from numpy.typing import NDArray

from control_plane.errors import BadInput, brief
from control_plane.spec.trace import TraceOptions, flag, parse_condition
from control_plane.spec.trace.columns import listed, matching

# Without padding, look-alike characters, or the apostrophe that tells a spreadsheet it is text.
_TIDY = r"""create macro tidy(cell) as case
    when regexp_full_match(cell, '[(-~]([ -~]*[!-~])?') then cell
    else regexp_replace(regexp_replace(
        translate(coalesce(cell, ''), '０１２３４５６７８９＋－−．，：／’', '0123456789+--.,:/'''),
        '\pZ', ' ', 'g'), '^\s*''?|\s+$', '', 'g') end"""
_NOT_A_NUMBER = "is not a number; correct or remove that row"


@dataclass
class Table:
    """`cells` has a column for each role, and `place`: where the row is in the file.

    Text from the user or the file reaches a query only through `bind`, so it is never read as SQL.
    """

    db: DuckDBPyConnection
    source: str
    options: TraceOptions
    max_rows: int
    # Every column of the file, and the one that has each role.
    names: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    # The roles that the file itself marks as numbers, whose decimal mark is not in doubt.
    typed: set[str] = field(default_factory=set)
    place_unit: str = "line"
    separator: str = ","
    notes: list[str] = field(default_factory=list)
    # The rows that are still kept, as the end of a query.
    rows: str = "from cells where true"
    _variables: int = 0

    def bind(self, value: object) -> str:
        self._variables += 1
        self.db.execute(f"set variable v{self._variables} = ?", [value])
        return f"getvariable('v{self._variables}')"

    def load(self, rows: str, cells: list[str], roles: dict[str, list[int]], **more: str) -> None:
        """`cells` picks each of `names` out of `rows`. A role has the first of its columns with a value."""
        self.columns = {role: self.names[indexes[0]] for role, indexes in roles.items()}
        # A URL's query would make every path differ, and may hold a key.
        paths = roles.get("path", ())
        cells = [f"split_part({cell}, '?', 1)" if n in paths else cell for n, cell in enumerate(cells)]
        for role, indexes in roles.items():
            more[role] = f"tidy(coalesce({', '.join(cells[index] for index in indexes)}))"
        values = _aliased({"place": "place::bigint", "wanted": self._wanted(cells, roles), **more})
        self.db.execute(f"{_TIDY}; create table cells as select {values} from {rows} limit {self.max_rows}")

    def _wanted(self, cells: list[str], roles: dict[str, list[int]]) -> str:
        """`--where`: a row needs one of the values given for a column, and none of those ruled out."""
        tests: dict[str, list[str]] = {}
        for name, keep, value in map(parse_condition, self.options.where or ()):
            if len(found := matching(self.names, name)) != 1 and name.lower() in roles:
                found = roles[name.lower()][:1]
            if len(found) != 1:
                names = listed([self.names[index] for index in found] or self.names)
                problem = f"has {'more than one' if found else 'no'} column {brief(name)}"
                raise BadInput(f"{self.source}: {problem}; give --where one of {names}")
            test = f"lower(tidy({cells[found[0]]})) {'in' if keep else 'not in'}"
            tests.setdefault(test, []).append(f"lower(tidy({self.bind(value)}))")
        return " and ".join(f"{test} ({', '.join(values)})" for test, values in tests.items()) or "true"

    def keep(self, condition: str) -> None:
        self.rows += f" and ({condition})"

    def derive(self, **columns: str) -> None:
        """Works out further columns once, or new values for some, and lets go of the rows not kept."""
        values = f"columns(lambda name: name not in {list(columns)}), {_aliased(columns)}"
        self.db.execute(f"create or replace table cells as select {values} {self.rows}")
        self.rows = Table.rows

    def query(self, sql: str) -> list[Any]:
        return self.db.execute(sql).fetchall()

    def select(self, values: str, where: str = "true") -> Any:
        """The first row that meets the condition, or the row that aggregates make of them all."""
        return next(iter(self.query(f"select {values} {self.rows} and ({where}) limit 1")), None)

    def has(self, where: str) -> bool:
        return bool(self.select("1", where))

    def count(self) -> int:
        return int(self.select("count(*)")[0])

    def array(self, value: str) -> NDArray[Any]:
        return self.db.execute(f"select {value} as value {self.rows}").fetchnumpy()["value"]

    def refuse(self, role: str, where: str, problem: str) -> None:
        """Blames the role's cell in the first row that meets the condition, if any does."""
        if not (row := self.select(f"place, {role}", where)):
            return
        start, cell = f"{self.source}: {self.place_unit} {row[0]}: {brief(self.columns[role])}", row[1]
        if not cell:
            condition = brief(f"{self.columns[role]}!=")
            raise BadInput(f"{start} has no value; fill it in, or leave such rows out: --where {condition}")
        if re.match(r"\W*(grand |sub)?(totals?|sum|average|mean)\b", cell, re.IGNORECASE):
            problem = "marks a row of totals, which is not a request; remove it"
        raise BadInput(f"{start}: {brief(cell)} {problem}")

    def fitting(self, role: str, readings: dict[str, str], option: str, problem: str) -> dict[str, str]:
        """Those readings that the option allows, and that fit every row. One that does not fit gives null."""
        allowed = [given] if (given := getattr(self.options, option)) else list(readings)
        misfits = {name: self.select("place", f"{readings[name]} is null") for name in allowed}
        if all(misfits.values()):
            row = f"place = {max(misfits.values())[0]}"
            self.refuse(role, f"{row} and coalesce({', '.join(readings.values())}) is null", problem)
            against = f"{flag(option)} {given}" if given else "the rows above it"
            self.refuse(role, row, f"does not agree with {against} on the {option.replace('_', ' ')}")
        return {name: readings[name] for name in allowed if not misfits[name]}

    def numbers(self, role: str, unit: str) -> dict[str, str]:
        """A column's value under each decimal mark that fits it all, or under "" if the mark is no matter."""
        found = {"": f"try_cast({role} as double)"}
        if role not in self.typed and self.has(rf"not regexp_full_match({role}, '\d+')"):
            text = rf"regexp_replace({role}, '(\d) ?(?:{unit})$', '\1', 'i')" if unit else role
            found = self.fitting(role, number_readings(text), "decimal_mark", _NOT_A_NUMBER)
        value = next(iter(found.values()))
        self.refuse(role, f"isfinite({value}) is not true", _NOT_A_NUMBER)
        return {"": value} if len(found) == 2 and not self.has(" != ".join(found.values())) else found

    def refuse_ambiguous(self, role: str, found: dict[str, str]) -> None:
        point, comma = self.select(", ".join(found.values()), differs := " != ".join(found.values()))
        fix = "give --decimal-mark point for the first, or comma for the second"
        self.refuse(role, differs, f"could be {point:g} or {comma:g}; {fix}")

    def counts(self, role: str) -> tuple[str, str]:
        """The decimal mark that a column of counts shows, if any, and its value."""
        found = self.numbers(role, "tokens?")
        # Tokens come whole, so 1,234 and 1.234 are both over a thousand. Only 1,000 stays in doubt.
        marks = [mark for mark in found if not self.has(f"{found[mark]} % 1 != 0")] or list(found)
        if len(found) == 2:
            larger = "point" if self.select(f"sum({' - '.join(found.values())})")[0] > 0 else "comma"
            # A format with three decimals would have given them to every cell.
            if len(marks) == 2 and self.has(" = ".join(found.values())):
                marks = [larger]
            elif len(marks) == 2 and self.separator != ",":
                self.refuse_ambiguous(role, found)
            if marks[0] == larger:
                example = self.select(role, " != ".join(found.values()))[0]
                self.notes.append(f"read counts like {example} as thousands")
        value, problem = found[marks[0]], "should be a whole number, 0 or more; correct or remove that row"
        self.refuse(role, f"{value} < 0 or {value} % 1 != 0", problem)
        return marks[0], value


def number_readings(text: str) -> dict[str, str]:
    whole = r"(\d+|[1-9]\d{0,2}([G '']\d{3})+)"
    return {
        mark: rf"""if(regexp_full_match({text},
            '[-+]?({whole.replace("G", grouping)}([{decimal}]\d*)?|[{decimal}]\d+)([eE][-+]?\d+)?'),
            try_cast(translate({text}, '{decimal}{grouping} ''', '.') as double), null)"""
        for mark, decimal, grouping in (("point", ".", ","), ("comma", ",", "."))
    }


def _aliased(columns: dict[str, str]) -> str:
    return ", ".join(f"{value} as {name}" for name, value in columns.items())
