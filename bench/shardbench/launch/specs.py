"""Gathers what a worker is told, so that no rank waits on the network or has to understand the user's files."""

import hashlib
from dataclasses import asdict
from pathlib import Path

from shardbench.config.cards import virtual_card
from shardbench.config.data_files import read_rows, reading_of, rows_needed
from shardbench.envs import hub
from shardbench.schema.json_files import write_json
from shardbench.schema.settings import Settings
from shardbench.schema.spec import Spec


def spec_for(settings: Settings, scratch: Path) -> Spec:
    rows, card = None, virtual_card(settings)
    if settings.command:  # which reads its own model and data
        return Spec(settings, card=asdict(card) if card else None)
    if settings.data != "synthetic":
        rows = (
            scratch / f"rows-{hashlib.sha256(repr((reading_of(settings), rows_needed(settings))).encode()).hexdigest()}"
        )
        if not rows.exists():
            write_json(rows, read_rows(Path(settings.data), settings).kept)
    return Spec(settings, *hub.fetch(settings), str(rows) if rows else None, asdict(card) if card else None)
