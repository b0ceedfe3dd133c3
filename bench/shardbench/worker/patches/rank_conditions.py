"""Finds the ranks that a script treats differently, from the comparisons in its source."""

import ast
import contextlib
import operator
import re
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    **dict.fromkeys((ast.In, ast.NotIn), lambda item, items: item in items),  # either splits the ranks the same way
}
_RANK = re.compile(r"(?<!lora_)(rank|process_index)\w*\W*$", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"(world(_size)?|num_processes|n(um)?_?gpus?)\W*$", re.IGNORECASE)

_Formula = Callable[[int], Any]  # of the rank


def _is_a_default(name: str, value: ast.expr) -> bool:
    """Whether an assignment is like `rank = 0`, which scripts have for a run without a launcher."""
    names = {"0": _RANK, "1": _WORLD_SIZE}.get(ast.unparse(value))
    return bool(names and names.search(name))


def _formula(node: ast.expr, world: int, assigned: dict[str, ast.expr]) -> _Formula:
    """Raises LookupError for an expression that depends on more than the rank and the world size."""
    match node:
        case ast.Constant(value=int(number)):
            return lambda rank: number
        case ast.BinOp(left=left, op=sign, right=right):
            apply, first, second = _OPERATORS[type(sign)], *(_formula(each, world, assigned) for each in (left, right))
            return lambda rank: apply(first(rank), second(rank))
        case ast.Compare():
            sides = [_formula(each, world, assigned) for each in (node.left, *node.comparators)]
            tests = list(zip([_OPERATORS[type(sign)] for sign in node.ops], sides, sides[1:], strict=False))
            return lambda rank: all(test(a(rank), b(rank)) for test, a, b in tests)
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            members = [_formula(item, world, assigned) for item in items]
            return lambda rank: [member(rank) for member in members]
        case ast.Name(id=name) if name in assigned and not _is_a_default(name, assigned[name]):
            with contextlib.suppress(LookupError):
                return _formula(assigned[name], world, {key: each for key, each in assigned.items() if key != name})
    if _RANK.search(text := ast.unparse(node)):
        return lambda rank: rank
    if _WORLD_SIZE.search(text):
        return lambda rank: world
    raise LookupError(text)


def ranks_treated_differently(source: bytes, world: int) -> list[int]:
    """One rank of each kind that the script's comparisons tell apart from both the first rank and the last."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):  # which the script's own start will report
        return []
    assignments = (node for node in nodes if isinstance(node, ast.Assign))
    assigned = {name.id: each.value for each in assignments for name in each.targets if isinstance(name, ast.Name)}
    answers = []
    for comparison in (node for node in nodes if isinstance(node, ast.Compare)):
        with contextlib.suppress(LookupError, ArithmeticError, TypeError):
            answers.append(list(map(_formula(comparison, world, assigned), range(world))))
    # The first and the last rank always run, so a comparison that they answer differently needs no further rank.
    answers = [answer for answer in answers if answer[0] == answer[-1]]
    kinds: dict[tuple[bool, ...], int] = {}
    for rank in range(world):
        kinds.setdefault(tuple(answer[rank] for answer in answers), rank)
    return [rank for rank in kinds.values() if rank > 0]
