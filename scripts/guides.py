"""Runs the commands of docs/guides, and writes their real output under them."""

import argparse
import re
import shlex
import subprocess
import tempfile
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
EXAMPLE = re.compile(r"```console\n\$ (?P<command>(?:.*\\\n)*.*)\n(?P<output>(?:(?!```).*\n)*)```")
_WIDTH = 116


def output_of(command: str, folder: Path) -> str:
    """Run a command in a folder that stands for the checkout, and return what it prints to stdout."""
    if not (folder / "examples").exists():
        (folder / "examples").symlink_to(ROOT / "examples")
    program, *words = shlex.split(command.replace("\\\n", " "))
    done = subprocess.run([ROOT / program, *words], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode in (0, 1) and done.stdout, done.stderr
    return done.stdout


def wrapped(output: str) -> str:
    """Wrap sentences as a terminal would. Tables and commands stay whole."""
    lines = []
    for line in map(str.rstrip, output.splitlines()):
        indent = line.removesuffix(line.lstrip())
        is_whole = not line or re.search(r"\S  +\S|─|^  python", line)
        lines += (
            [line] if is_whole else textwrap.wrap(line, _WIDTH, subsequent_indent=indent * 2, break_on_hyphens=False)
        )
    return "".join(f"{line}\n" for line in lines)


def rewrite(guide: Path, folder: Path) -> None:
    def with_its_output(example: re.Match[str]) -> str:
        return f"```console\n$ {example['command']}\n{wrapped(output_of(example['command'], folder))}```"

    guide.write_text(EXAMPLE.sub(with_its_output, guide.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guides", nargs="*", type=Path, default=GUIDES)
    for path in parser.parse_args().guides:
        with tempfile.TemporaryDirectory() as scratch:
            rewrite(path, Path(scratch))
