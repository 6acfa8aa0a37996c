"""What people call their columns."""

import re
from collections.abc import Sequence

# The earlier name wins where a table has two.
PATH = (
    "path videopath filepath clippath relativepath fullpath filename videofile file videoname "
    "video clip clipname url name"
).split()
LABEL = (
    "label labels class classname labelname category target action activity labelid classid "
    "classindex labelindex classidx categoryid tag y classes actions categories gesture gt "
    "groundtruth"
).split()
START = "start startframe starttime timestart startseconds startsec begin from first".split()
END = "end endframe endtime timeend endseconds endsec stop stopframe to last".split()
SPLITS = "train training val valid validation dev eval test testing".split()
_NEVER_A_LABEL = set(
    "id index idx videoid split subset duration length frames numframes nframes fps width height "
    "size notes note comment comments caption captions description text prompt sentence "
    "title narration transcript summary question answer instruction seconds framerate resolution "
    "bitrate codec bytes date time timestamp source license licence score weight fold uuid md5 "
    "hash indexlevel0 unnamed level0".split()
)
_OF_CLASSES = set(
    "label labels class classes category categories name names actions activities gestures verb "
    "verbs noun nouns".split()
)
_KNOWN = {*PATH, *LABEL, *START, *END, *_NEVER_A_LABEL}


def normal(heading: str) -> str:
    """A heading without case, spacing or a unit in brackets."""
    return re.sub(r"\([^()]*\)|\[[^][]*\]|[\W_]", "", heading.lower())


def words(heading: str) -> list[str]:
    """The words of `video_id`, `videoId` or `Video ID`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", heading).lower())


def is_known(heading: str) -> bool:
    return normal(heading) in _KNOWN


def ends_in_label(heading: str) -> bool:
    """Whether it is a heading such as `action_label` or `verb_class_id`."""
    spaced = " ".join(words(heading))
    if re.match(r"(n|num|number|is|has) ", spaced):  # A count or a flag, such as `num_labels`.
        return False
    return bool(re.search(r"\b(labels?|class|category)( (id|idx|index|name))?$", spaced))


def could_head_classes(line: str) -> bool:
    """Whether the first line of a class file reads like `Activities` or `List of class names`."""
    return normal(line) in LABEL or not _OF_CLASSES.isdisjoint(words(line))


def is_never_a_label(heading: str) -> bool:
    """Whether the heading names something else, as `duration_ms` and `short_caption` do."""
    if normal(heading) in ("", *PATH, *START, *END, *_NEVER_A_LABEL):
        return True
    # `verb_id` and `sign_index` may well be labels.
    return not _NEVER_A_LABEL.isdisjoint(set(words(heading)) - {"id", "idx", "index"})


def overrules_position(heading: str) -> bool:
    """Whether this heading of the column after the path shows that it holds no labels."""
    # In a comment such as `# video id`, the id may be a class number.
    vague = normal(heading) in ("", "id", "idx", "index", "name") or ends_in_label(heading)
    return is_never_a_label(heading) and not vague


def is_header(cells: Sequence[str]) -> bool:
    """Whether the names alone show a header. A title that starts with "video" does not."""
    unnamed_index = not normal(cells[0])  # As pandas saves a frame.
    names_path = any(normal(cell) in PATH for cell in cells)
    return names_path and (len(cells) == 1 or unnamed_index + sum(map(is_known, cells)) > 1)


def could_head(cells: list[str], row: list[str]) -> bool:
    """Whether cells that name no path column are the header of `row`, and not a title."""
    if sum(map(is_known, cells)) > 1 or cells == ["", "0"]:  # The latter is a pandas series.
        return len(cells) >= len(row)
    if len(cells) != len(row) or len(cells) < 2 or any(cell[:1].isdigit() for cell in cells):
        return False
    return all(heading or not cell for heading, cell in zip(cells[1:], row[1:], strict=True))
