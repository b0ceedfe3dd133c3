"""Copies a trial's files as they grow, from a machine that shares no file system with the run folder."""

import base64
from pathlib import Path

_PIECE_BYTES = 4 * 2**20  # torch's store takes 8 MB at most

Changes = dict[str, str]
"""For each file, what has been added to it, in base64."""


class Mirror:
    def __init__(self, folder: Path, prefix: str = "") -> None:
        """`prefix` keeps apart the files that every node has under one name."""
        self._folder, self._prefix = folder, prefix
        self._sent: dict[str, int] = {}

    def changes(self) -> Changes:
        """The bytes that were added since the last call, up to one piece. Empty once everything has been sent."""
        changes: Changes = {}
        room = _PIECE_BYTES
        for path in sorted(self._folder.glob("[!.]*")):
            with path.open("rb") as file:
                file.seek(self._sent.get(path.name, 0))
                added = file.read(room)
                self._sent[path.name] = file.tell()
            if added:
                name = path.name if path.name.startswith("rank") else self._prefix + path.name
                changes[name] = base64.b64encode(added).decode()
                room -= len(added)
        return changes


def apply_changes(folder: Path, changes: Changes) -> None:
    for name, added in changes.items():
        with (folder / Path(name).name).open("ab") as file:
            file.write(base64.b64decode(added))
