"""Amounts of memory and percentages, as people write them."""

import re

from shardbench.schema.errors import BadInput

_SIZE = re.compile(r"(\d{1,15}(?:\.\d{1,15})?(?:e\+?\d\d?)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)


def parse_bytes(name: str, text: str) -> int:
    """Parse a size. A GB is 2^30 bytes here, as it is on a GPU's label."""
    found = _SIZE.fullmatch(text.strip())
    size = int(float(found[1]) * 1024 ** " kmgt".index((found[2] or " ").lower())) if found else 0
    if not 2**20 <= size <= 2**50:
        raise BadInput(f"{name} must be from 1 MiB to 1024 TiB, with its unit, as in 40GB or 512 MiB, not '{text}'.")
    return size


def parse_percent(name: str, text: str) -> float:
    """Parse a percentage, and return it as a fraction."""
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value < 100 or (0 < value < 1 and "%" not in text):  # 0.05 could mean either
        raise BadInput(f"{name} must be a percentage below 100, such as 5% or 0.5%, not '{text}'.")
    return value / 100


def with_exponent(text: str) -> str:
    """Rewrite `2B` as `2e9`, and likewise K, M and T."""
    exponent = {"k": 3, "m": 6, "b": 9, "t": 12}.get(text[-1:].lower())
    return f"{text[:-1].strip()}e{exponent}" if exponent else text
