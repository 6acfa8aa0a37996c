"""From the labels in a list to the numbers in a batch."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..._core.warn import warn
from ...errors import ConfigurationError
from .cells import as_number, plain_name
from .classes import Classes, read_classes
from .columns import LABEL, normal, words
from .messages import list_error, listed, printable, quoted
from .options import ReadOptions
from .row import Row, Rows

NO_LABEL = -1
MAX_LABEL = 1_000_000
_FOR_MISSING = ("NA", "N/A", "#N/A", "NaN", "nan", "NULL", "null", "<NA>")
"""What R, pandas, spreadsheets and databases write into an empty cell."""
_SPLIT = re.compile(
    r"(?i)(\S+[-_])?(train|training|val|valid|validation|dev|eval|test|testing)"
    r"[-_ ]?(set|data|split|videos|clips|\d*)"
)
_OF_CLASSES = set(
    "label labels class classes category categories name names actions activities gestures verb "
    "verbs noun nouns".split()
)

Label = int | tuple[int, ...]
Examples = Mapping[str, Row]
"""Each label as it is written, with the first row that has it."""


def assign_labels(
    rows: Rows, classes: Any, labels: str | None, options: ReadOptions
) -> tuple[list[Label], list[str]]:
    """Each row's label, and the class names in label order."""
    if not (labels is None or (isinstance(labels, str) and labels == "folder")):
        raise ConfigurationError(
            'labels must be None or "folder". To give each video its own, pass videos as '
            "(path, label) pairs. To name their column, pass columns=."
        )
    if labels == "folder":
        rows = _labelled_by_folder(rows)
    examples = rows.examples()
    if options.multi_label:
        _refuse_multi_hot(examples)
    if classes is None:
        numbers, names = _from_rows(_examples(examples))
        if labels is None and any(row.named for row in examples):
            nested = any(row.labels and _parent(row) != row.labels[0] for row in examples)
            _warn_of_splits_as_classes(names, nested)
    else:
        given = read_classes(classes, options.encoding, options.storage)
        names = list(given.names.values())
        if options.selection is None and not any(rows.labels):
            # As in UCF101's test lists, where only the folder tells the class.
            known = set(map(plain_name, names))
            if any(_parent(row) in known for row in rows):
                rows = _labelled_by_folder(rows)
                examples = rows.examples()
        numbers = _from_classes(_examples(examples), given)

    def label_of(written: tuple[str, ...]) -> Label:
        if options.multi_label:
            return tuple(sorted({numbers[text] for text in written} - {NO_LABEL}))
        return numbers[written[0]] if written else NO_LABEL

    by_cell = {row.labels: label_of(row.labels) for row in examples}
    return list(map(by_cell.__getitem__, rows.labels)), names


def _parent(row: Row) -> str:
    return plain_name(os.path.basename(os.path.dirname(row.path)))


def _labelled_by_folder(rows: Rows) -> Rows:
    labelled = Rows()
    for row in rows:
        labelled.add(row.path, (_parent(row),), row.segment, row.where, named=True)
    return labelled


def _examples(rows: Sequence[Row]) -> Examples:
    examples: dict[str, Row] = {}
    for row in rows:
        for text in row.labels:
            examples.setdefault(text, row)
    return examples


def _refuse_multi_hot(rows: Sequence[Row]) -> None:
    """A 0 or a 1 for each class would be misread as the classes 0 and 1."""
    cells = {row.labels: row for row in rows}
    pairs = len(cells) > 1 and all(len(cell) == 2 and _are_zeros_and_ones(cell) for cell in cells)
    for row in cells.values():
        if (pairs or len(row.labels) > 2) and _are_zeros_and_ones(row.labels):
            raise list_error(
                f"{row.where}: {listed(row.labels, 5)} look like a mark for each class. List the "
                "numbers or names of the video's classes, or carry the column under another key."
            )


def _are_zeros_and_ones(labels: Sequence[str]) -> bool:
    return all(as_number(text) in (0, 1) for text in labels)


def _label_number(text: str, row: Row) -> int | None:
    """The label as a number, or None if it is a name."""
    if row.named:
        return None
    number = as_number(text)
    if number is None:
        if re.fullmatch(r"[\d\s,;.|']+|\[[\d\s,]*\]", text):
            raise list_error(
                f"{row.where}: {quoted(text)} is not one label. Give one number or name, or pass "
                "the separator between several as multi_label=."
            )
        return None
    if number % 1 or not NO_LABEL <= number <= MAX_LABEL:
        raise list_error(
            f"{row.where}: the label {quoted(text)} is not a whole number from -1 to "
            f"{MAX_LABEL:,}. Carry other targets under another key of columns=."
        )
    return int(number)


def _from_rows(examples: Examples) -> tuple[dict[str, int], list[str]]:
    numbers = {text: _label_number(text, row) for text, row in examples.items()}
    names = sorted(text for text, number in numbers.items() if number is None)
    known = {text: number for text, number in numbers.items() if number is not None}
    if not names:
        return known, [str(number) for number in range(max(known.values(), default=NO_LABEL) + 1)]
    if other := next((text for text, number in known.items() if number != NO_LABEL), None):
        raise list_error(
            f"{examples[names[0]].where}: the label {quoted(names[0])} is a name, but "
            f"{examples[other].where} has the number {other}. Use one kind, or pass classes=."
        )
    _warn_of_doubtful_names({name: examples[name] for name in names})
    return known | {name: label for label, name in enumerate(names)}, names


def _from_classes(examples: Examples, classes: Classes) -> dict[str, int]:
    names = [plain_name(name) for name in classes.names.values()]
    by_name = {name: label for label, name in enumerate(names)}
    by_number = {number: label for label, number in enumerate(classes.names)}
    alike = by_spelling(names)

    def label_of(text: str, row: Row) -> int:
        if text in by_name:
            return by_name[text]
        number = _label_number(text, row)
        if number == NO_LABEL:
            return NO_LABEL
        if number in by_number:
            return by_number[number]
        if number is None and len(same := alike.get(_spelling(text), [])) == 1:
            return by_name[same[0]]
        raise list_error(
            f"{row.where or row.path}: the label {quoted(text)} is not among the {len(names)} "
            f"classes ({listed(names, 3)}), which are numbered from {min(by_number)}. "
            "Correct it, or add it to classes. In a text file of them, # starts a comment."
        )

    numbers = {text: label_of(text, row) for text, row in examples.items()}
    used = set(numbers.values()) - {NO_LABEL}
    # Where labels are numbers, a heading takes the 0 and leaves the last class unused.
    of_pandas = names[0] == "0" and "1" not in names  # pandas heads an unnamed series with 0.
    like_heading = normal(names[0]) in LABEL or not _OF_CLASSES.isdisjoint(words(names[0]))
    heading = of_pandas or (like_heading and names[0] not in numbers)
    pushed_out = heading and len(names) - 1 not in used
    if classes.first_line and used and (0 not in used or pushed_out):
        warn(
            f"{printable(classes.first_line)}: {quoted(names[0])} is class 0, but no video is "
            "labelled with that name. If it is a heading, remove it, since it shifts every label "
            "by one. If it is a class, number the lines."
        )
    return numbers


def _spelling(name: str) -> str:
    """What is left of a name without case, width, brackets, a last period and gaps in words."""
    name = unicodedata.normalize("NFKC", name).casefold().replace("\u2019", "'")
    name = re.sub(r"[][\u200b-\u200f\u2060\xad]|\.$", "", name)
    return re.sub(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])", "", name).strip()


def by_spelling(names: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[_spelling(name)].append(name)
    return groups


def _warn_of_doubtful_names(names: Examples) -> None:
    """`names` are the classes that a list makes by itself, without `classes=`."""
    if alike := [group for group in by_spelling(names).values() if len(group) > 1]:
        pairs = "; ".join(
            " and ".join(f"{quoted(n)} ({names[n].where or names[n].path})" for n in group[:4])
            for group in alike[:5]
        )
        warn(
            f"Labels that differ only in spelling are separate classes: {printable(pairs)}"
            f"{'; and more' * (len(alike) > 5)}. To merge them, spell them alike or pass classes=."
        )
    # A folder's name is no cell, and cannot have been misread.
    cells = {name: row for name, row in names.items() if not row.named}

    def doubt(name: str, remark: str) -> None:
        warn(printable(f"{cells[name].where}: the label {quoted(name)} {remark}."))

    if cells and all(re.search(r"\S \d+\.\d+ \d+\.\d+$", name) for name in cells):
        doubt(min(cells), "seems to end in a start and an end. Cut them off")
    sentences = [name for name in cells if name.count(" ") > 1 and name[-1] in ".!?"]
    if len(sentences) > max(1, len(cells) / 2):
        fix = 'Carry them with columns={"path": ..., "caption": ...}, or else pass classes='
        doubt(sentences[0], f"seems to be a caption, and each such becomes a class. {fix}")
    if missing := next((name for name in _FOR_MISSING if name in cells), None):
        doubt(missing, "becomes a class. If it means no label, empty those cells, or pass classes=")
    for name in cells:
        separator = re.search(r"[;|,]", name)
        if separator and any(part.strip() in cells for part in name.split(separator[0])):
            fix = f'To split it, pass multi_label="{separator[0]}". To keep it whole, pass classes='
            doubt(name, f"becomes one class, though a part of it is a class too. {fix}")
            break


def _warn_of_splits_as_classes(folders: Sequence[str], nested: bool) -> None:
    """`folders` have become the classes. They are `nested` if they have subfolders themselves."""
    splits = [name for name in folders if _SPLIT.fullmatch(name)]
    half = len(folders) / 2
    if len(splits) > half or (nested and len(splits) == half):
        warn(
            f"The folders {listed(splits, 5)} became the classes, but look like splits of the "
            'data. Pass one of them in place of the folder above, or pass labels="folder" to '
            "label each video by its own folder. If they are the classes, pass classes=."
        )
