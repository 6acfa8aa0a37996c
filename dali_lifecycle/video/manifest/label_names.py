"""Class names that resemble each other, or that were probably not meant as classes."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .headings import SPLITS
from .messages import listed, quoted, warn
from .row import Row

_FOR_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
"""What R, pandas, spreadsheets and databases write into an empty cell."""
_SPLIT = re.compile(rf"(?i)(\S+[-_])?({'|'.join(SPLITS)})[-_ ]?(set|data|split|videos|clips|\d*)")


def spelling(name: str) -> str:
    """What is left of a name without case, width, brackets, a last period and gaps in words."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")
    name = re.sub(r"[][\u200b-\u200f\u2060\xad]|\.$", "", name)
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])", "", name).strip()


def by_spelling(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[spelling(name)].append(name)
    return groups


def warn_of_doubtful_names(names: Mapping[str, Row]) -> None:
    """`names` are the classes that a list makes by itself, each with the first row that has it."""
    if alike := [group for group in by_spelling(names).values() if len(group) > 1]:
        pairs = "; ".join(
            " and ".join(f"{quoted(n)} ({names[n].where or names[n].path})" for n in group[:4])
            for group in alike[:5]
        )
        warn(
            f"Labels that differ only in spelling are separate classes: {pairs}"
            f"{'; and more' * (len(alike) > 5)}. To merge them, spell them alike or pass classes=."
        )
    # A folder's name is no cell, and cannot have been misread.
    cells = {name: row for name, row in names.items() if not row.named}
    for name, doubt in _doubts(cells) if cells else ():
        warn(f"{cells[name].where}: the label {quoted(name)} {doubt}")


def warn_of_splits_as_classes(folders: Sequence[str], nested: bool) -> None:
    """`folders` have become the classes. They are `nested` if they have subfolders themselves."""
    splits = [name for name in folders if _SPLIT.fullmatch(name)]
    half = len(folders) / 2
    if len(splits) > half or (nested and len(splits) == half):
        warn(
            f"The folders {listed(splits, 5)} became the classes, but look like splits of the "
            'data. Pass one of them in place of the folder above, or pass labels="folder" to '
            "label each video by its own folder. If they are the classes, pass classes=."
        )


def _doubts(names: Mapping[str, Row]) -> Iterator[tuple[str, str]]:
    """For each kind of mistake that the names suggest, one such name and what to say of it."""
    if all(re.search(r"\S \d+\.\d+ \d+\.\d+$", name) for name in names):
        yield (
            next(iter(names)),
            "seems to end in a start and an end, which make each one a class of its own. Cut them "
            "off.",
        )
    sentences = [name for name in names if name.count(" ") > 1 and name[-1] in ".!?"]
    if len(sentences) > max(1, len(names) / 2):
        yield (
            sentences[0],
            "seems to be a caption, and each such becomes a class. Carry them with "
            'columns={"path": ..., "caption": ...}, or pass classes= if they are classes.',
        )
    if missing := next((name for name in _FOR_MISSING if name in names), None):
        yield (
            missing,
            "becomes a class. If it means no label, empty those cells. If it is a class, pass "
            "classes=.",
        )
    for name in names:
        separator = re.search(r"[;|,]", name)
        if separator and any(part.strip() in names for part in name.split(separator[0])):
            yield (
                name,
                "becomes one class, though a part of it is a class too. To split it, pass "
                f'multi_label="{separator[0]}". To keep it whole, pass classes=.',
            )
            return
