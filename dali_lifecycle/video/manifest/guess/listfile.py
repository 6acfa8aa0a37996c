"""Text lists that are not valid CSV: DALI's, UCF101's, and tables with titles or stray quotes."""

from ..layout import table_of
from ..options import ReadOptions
from ..table import Columns, Table
from ..text import split_lines
from .layout import guess_layout
from .selection import follow_selection
from .splitting import Splitter, split_rows


def read_untidy_list(name: str, text: str, options: ReadOptions) -> Table:
    lines = split_lines(name, text)
    if options.selection is None:
        layout = guess_layout(name, lines, options)
    else:
        layout = follow_selection(name, lines, options.root, options.selection)
    if layout is None:
        return Table([], Columns(0))
    rows = split_rows(
        name, lines, Splitter(layout.separator, options.root),
        after=layout.after, names_video=layout.names_video, is_no_comment=layout.may_name_file,
    )  # fmt: skip
    return table_of(name, lines, rows, layout, options)
