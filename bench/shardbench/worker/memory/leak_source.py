"""Finds in the source the statement that adds a tensor to a variable."""

import ast
import linecache
from dataclasses import dataclass
from types import CodeType

from shardbench.worker.memory import stacks

_ADDING = {"append", "appendleft", "extend", "insert", "add", "add_", "update", "setdefault"}
LOSE_THE_TENSOR = frozenset({"item", "tolist", "numpy", "size", "shape", "numel"})
LOSE_THE_GRAPH = LOSE_THE_TENSOR | {"detach", "data"}


@dataclass(frozen=True)
class LeakSource:
    variable: str
    where: str
    made_at: str | None  # where the variable that it adds was last given a value


def _words(tree: ast.AST) -> set[object]:
    return {getattr(node, key, None) for node in ast.walk(tree) for key in ("id", "attr")} | {
        node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)
    }


def _attached(tree: ast.AST, harmless: frozenset[str]) -> list[str]:
    """The variables that an expression may keep alive, other than through a `harmless` attribute."""
    if isinstance(tree, ast.Name):
        return [tree.id] if isinstance(tree.ctx, ast.Load) else []
    if isinstance(tree, ast.Attribute) and tree.attr in harmless:
        return []
    if isinstance(tree, ast.Call) and isinstance(tree.func, ast.Name):
        return (
            []
            if tree.func.id in ("float", "int", "len", "str")
            else [n for a in tree.args for n in _attached(a, harmless)]
        )
    return [name for child in ast.iter_child_nodes(tree) for name in _attached(child, harmless)]


def _addition(node: ast.AST, harmless: frozenset[str]) -> tuple[ast.expr, list[str], bool] | None:
    """A statement's target, the variables that it puts there, and whether it surely adds to what was there."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _ADDING:
        return (
            node.func.value,
            [name for each in (*node.args, *node.keywords) for name in _attached(each, harmless)],
            True,
        )
    if isinstance(node, ast.AugAssign):
        return node.target, _attached(node.value, harmless), True
    if isinstance(node, ast.Assign):
        target, added = node.targets[0], _attached(node.value, harmless)
        own = _words(target) - {None, "self"}
        if isinstance(target, ast.Subscript) or own & _words(node.value):
            others = [name for name in added if name not in own and name != "self"]
            return target, others or added, isinstance(target, ast.Subscript | ast.Name | ast.Attribute)
    return None


def _last_assigned(tree: ast.AST, names: list[str], line: int) -> int | None:
    """The line that last assigned one of `names` in this function, other than by scaling it. None for an argument."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    functions = [function for function in functions if function.lineno <= line <= (function.end_lineno or 0)]
    found = []
    for node in ast.walk(max(functions, key=lambda function: function.lineno, default=tree)):
        if isinstance(node, ast.Assign) and node.lineno < line and isinstance(node.value, ast.Call | ast.Attribute):
            assigned = _words(node.targets[0]).intersection(names)
            found += [node.lineno] if assigned and not assigned & _words(node.value) - {"loss"} else []
    return max(found, default=None)


def find_leak_source(
    names: list[str],
    files: list[str],
    running: list[CodeType],
    kept: set[str],
    harmless: frozenset[str],
    allocated_at: str | None,
) -> LeakSource | None:
    """Find the line that adds to a variable. `names` are its names, nearest first, and `running` has it as a local.

    `kept` are the variables that now hold one of its tensors, and `harmless` the attributes that cannot leak.
    `allocated_at` is the line at which one of the tensors was allocated, if that is known.
    """
    best: tuple[tuple[object, ...], LeakSource] | None = None
    for file in dict.fromkeys(file for file in files if stacks.author(file) != "machinery"):
        source = "".join(linecache.getlines(file))
        try:
            tree = ast.parse(source if any(name in source for name in names) else "")
        except SyntaxError:  # it has been edited since it was imported
            continue
        own_lines = {line for code in running if code.co_filename == file for _, _, line in code.co_lines()}
        for node in ast.walk(tree):
            target, added, surely = _addition(node, harmless) or (node, [], False)
            if added and isinstance(node, ast.stmt | ast.expr) and (named := [n for n in names if n in _words(target)]):
                users, local = stacks.author(file) == "user", node.lineno in own_lines
                path, made = stacks.short_path(file), _last_assigned(tree, added, node.lineno)
                made_at = f"{path}:{made}" if made else None
                adds_what_was_allocated = made_at is not None and made_at == allocated_at
                rank: tuple[object, ...] = (users, surely, -names.index(named[0]), adds_what_was_allocated)
                rank += (len(named), local, not kept.isdisjoint(added))
                if best is None or rank > best[0]:
                    best = rank, LeakSource(ast.unparse(target), f"{path}:{node.lineno}", made_at)
    return best and best[1]
