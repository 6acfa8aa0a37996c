"""Rows that spreadsheets have beside their data: units under the header, and totals."""

import re
from collections.abc import Sequence

_UNIT = re.compile(r"[(\[].*[)\]]|\W|m?s|sec(ond)?s?|min|frames?|fps|px|[kmg]b|hh:mm:ss", re.I)
_TOTAL = re.compile(r"((grand |sub-?)?totals?|sum|average|mean|count):?", re.I)


def are_units(cells: Sequence[str]) -> bool:
    return all(_UNIT.fullmatch(cell.strip()) for cell in cells if cell.strip())


def names_a_total(cell: str) -> bool:
    return bool(_TOTAL.fullmatch(cell.strip()))
