"""Parses the overlay's log of what a command has read. overlay/log.c writes it."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Reads:
    files: dict[Path, tuple[int, int]] = field(default_factory=dict)  # size and mtime in ns, when it was first read
    packages: set[Path] = field(default_factory=set)  # entries of site-packages
    listed: set[Path] = field(default_factory=set)  # folders
    missing: set[Path] = field(default_factory=set)  # looked for, and not found


def parse_reads(log: Path) -> Reads:
    reads = Reads()
    for entry in map(os.fsdecode, log.read_bytes().split(b"\0")[:-1]):
        kind, rest = entry[0], entry[1:]
        if kind == "F":
            size, modified_ns, path = rest.split(" ", 2)
            reads.files.setdefault(Path(path), (int(size), int(modified_ns)))
        else:
            {"P": reads.packages, "L": reads.listed, "M": reads.missing}[kind].add(Path(rest))
    return reads
