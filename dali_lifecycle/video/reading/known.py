"""Whether what is read from a file is still what its table of packets describes."""

from dataclasses import dataclass

from ..index.container import fingerprint
from ..index.info import DAMAGE
from ..index.packets import PacketTable
from ..storage import Changed, StoredFile, Version


@dataclass
class KnownFile:
    table: PacketTable
    moves: bool = False
    """The table is from an index that moves with the data, so the file may have any time."""
    stale: bool = False
    copy: Version | None = None
    """A version of the file that was found to be a copy of the scanned one."""

    def proves_unchanged(self, file: StoredFile, version: Version | None) -> bool:
        """If not, the packets' checksums must decide. Raises `Changed` if there is no doubt.

        Size and mtime can survive a change. The ctime cannot, but a plain copy changes it too.
        """
        facts = self.table.facts
        if version is None:
            return False
        same_time = version.changed_ns == facts.changed_ns
        if version not in (facts.version, self.copy):
            possible = version.size == facts.size and (same_time or self.moves)
            # Mending a file may leave its start, its middle and its end as they were.
            possible &= self.table.info.cpu_reason != DAMAGE
            if not possible or fingerprint(file, version.size) != facts.fingerprint:
                raise Changed("was being written to while it was read")
            self.copy = version
        return same_time
