"""`dali-lifecycle run`. The command takes this process over, with its signals and exit status."""

import os
import signal
import sys

from .._core import tally
from .._run.install import cover_new_processes


def run(command: list[str]) -> int:
    """Returns only if the command cannot start, with the status that a shell would give."""
    cover_new_processes()
    os.environ[tally.VARIABLE] = "1"
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)  # Python ignores these, which the command would too.
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        fix = "Name a program first, as in `dali-lifecycle run python train.py`."
        print(f'Error: "{command[0]}" cannot be started: {error}. {fix}', file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
