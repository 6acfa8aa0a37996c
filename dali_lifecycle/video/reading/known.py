"""Whether what is read from a file is still what its table of packets describes."""

from dataclasses import dataclass

from ..scanning.container import fingerprint
from ..scanning.images import frame_names
from ..scanning.info import DAMAGE
from ..scanning.packets import PacketTable
from ..storage import Changed, StoredFile, Version, is_url
from ..storage.members import Member


@dataclass
class KnownFile:
    table: PacketTable
    moves: bool = False
    """The table is from an index that moves with the data, so the file may have any time."""
    stale: bool = False
    copy: Version | None = None
    """A version of the file that was found to be a copy of the scanned one."""
    checked: Version | None = None
    """The version of its archive or folder at the last `check_row`."""

    def check_row(self, file: StoredFile) -> None:
        """Raises `Changed` if a member has other labels or texts, or a folder other frames."""
        facts = self.table.facts
        if not (isinstance(file, Member) or facts.version.is_folder):
            return
        if self.checked is not None and is_url(file.name):  # Asking again would cost requests.
            return
        version = (file.archive if isinstance(file, Member) else file).version()
        if version == self.checked:
            return
        if isinstance(file, Member):
            file.check_texts(version)
        elif not version.proves(facts.version) and frame_names(file) != list(facts.images):
            raise Changed("has other frames than when it was indexed")
        self.checked = version

    def proves_unchanged(self, file: StoredFile, version: Version | None) -> bool:
        """If not, the packets' checksums must decide. Raises `Changed` if there is no doubt.

        Size and mtime can survive a change. The ctime cannot, but a plain copy changes it too.
        """
        facts = self.table.facts
        if version is None:
            return False
        same_time = version.changed_ns == facts.changed_ns
        if version not in (facts.version, self.copy) or not version.is_sure:
            possible = version.size == facts.size and (same_time or self.moves)
            # Mending a file may leave its start, its middle and its end as they were.
            possible &= self.table.info.cpu_reason != DAMAGE or version == facts.version
            if not possible or fingerprint(file, version.size) != facts.fingerprint:
                raise Changed("was being written to while it was read")
            self.copy = version
        return same_time and version.is_sure
