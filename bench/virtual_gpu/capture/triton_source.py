"""What a Triton kernel's source says that it does with each of its arguments."""

import ast
import functools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Accesses:
    parameters: tuple[str, ...]
    constants: frozenset[str]  # the parameters that are `tl.constexpr`
    loads: Counter[str]  # how many places in the source go through each name
    stores: Counter[str]
    multiplies: bool


def _called(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", "")


def _names_in(node: ast.AST) -> Iterator[str]:
    """An index that was loaded from one tensor does not make an address that tensor's."""
    if isinstance(node, ast.Name):
        yield node.id
    elif _called(node) != "load":
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child)


@functools.cache
def accesses_in(source: str, name: str | None = None) -> Accesses:
    """The loads and stores of the function `name`, or else of the last in `source`, without those that it calls."""
    functions = [node for node in ast.parse(textwrap.dedent(source)).body if isinstance(node, ast.FunctionDef)]
    function = next((each for each in functions if each.name == name), functions[-1])
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    made_from: dict[str, set[str]] = defaultdict(set)
    for node in nodes:
        if isinstance(node, ast.Assign):
            for target in _names_in(node.targets[0]):
                made_from[target].update(_names_in(node.value))

    def roots(address: ast.AST) -> set[str]:
        found = list(dict.fromkeys(_names_in(address)))
        for each in found:
            found += made_from[each].difference(found)
        return set(found)

    loads, stores = Counter[str](), Counter[str]()
    for node in nodes:
        if isinstance(node, ast.Call) and (given := [*node.args, *(keyword.value for keyword in node.keywords)]):
            atomic = _called(node).startswith("atomic_")
            loads.update(roots(given[0]) if atomic or _called(node) == "load" else ())
            stores.update(roots(given[0]) if atomic or _called(node) == "store" else ())
    parameters = function.args.args
    constants = (each.arg for each in parameters if each.annotation and "constexpr" in ast.dump(each.annotation))
    multiplies = any(_called(node) == "dot" for node in nodes)
    return Accesses(tuple(each.arg for each in parameters), frozenset(constants), loads, stores, multiplies)
