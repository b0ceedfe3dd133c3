"""What a worker is told, and the files of a trial's folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardbench.schema.json_files import read_json, write_json
from shardbench.schema.settings import Settings

STACKS_SIGNAL = 41
"""Asks the processes of a user's command for their stacks. Scripts and launchers have their own uses for SIGUSR1."""

STOP_FILE, VARIABLES_FILE = "stop", "variables.txt"
"""In a command's SHARDBENCH_SITE: the first asks its ranks to stop, and they list in the second what they look up."""

WINDOW = 1024
"""Rows of data are shuffled within windows of this many, so a run reads only the windows that it uses."""


@dataclass(frozen=True)
class Spec:
    """All that a worker is told. It writes beside the spec's file."""

    settings: Settings
    model_dir: str | None = None  # None for a preset with random weights
    tokenizer_dir: str | None = None  # None for synthetic data and for the byte tokenizer
    data_file: str | None = None  # JSON: the [source, target] rows that the controller has read
    card: dict[str, Any] | None = None  # the fields of a virtual_gpu.Card
    node: int = 0
    rendezvous: str | None = None  # host:port of the first node, for a case on several

    def write(self, path: Path) -> None:
        write_json(path, self)

    @classmethod
    def read(cls, path: Path) -> "Spec":
        values = read_json(path)
        return cls(**values | {"settings": Settings.from_flat(values["settings"])})


class TrialFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.spec, self.attempt, self.launch_log = folder / "spec.json", folder / "attempt.txt", folder / "launch.log"
        self.exits = folder / "exits.json"  # how the launcher saw its ranks end
        self.ending = folder / "ending.json"  # where each rank was when it was cut short, and Linux's OOM kills
        self.held_back_files, self.held_back_services = (
            folder / "held-back-files.txt",
            folder / "held-back-services.txt",
        )
        self.unknown_values = folder / "unknown-values.txt"
        self.trainer = folder / "trainer.json"
        self.inputs = folder / "inputs.json"  # what it read, to tell later whether its results are out of date
        self.outcome = folder / "outcome.json"  # written last: a trial without it did not finish

    def records(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.jsonl"

    def ranks_seen(self) -> list[int]:
        numbers = (path.name.partition(".")[0].removeprefix("rank") for path in self.folder.glob("rank*.*"))
        return [int(number) for number in numbers if number.isdecimal()]

    def log(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.log"

    def printed(self, rank: int) -> str:
        return self.log(rank).read_text(errors="replace") if self.log(rank).exists() else ""

    def output(self) -> str:
        """The end of what the launcher, or a user's command, has printed."""
        if not self.launch_log.exists():
            return ""
        with self.launch_log.open("rb") as file:
            file.seek(max(0, self.launch_log.stat().st_size - 2**18))
            return file.read().decode(errors="replace")

    def snapshot(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.snapshot.pickle"

    def work_log(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.work.zip"

    def trace(self, rank: int) -> Path:
        return self.folder / f"rank{rank}.trace.json"
