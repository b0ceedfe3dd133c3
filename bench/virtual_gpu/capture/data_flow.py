"""Follows a value through a script's source, from the line that reads it to any branch or shape that it decides.

A number that has left a tensor is a plain Python number, so it cannot be followed as the script runs.
"""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from typing import NamedTuple

_READS = {"item", "tolist", "numpy", "float", "int", "bool", "equal", "allclose", "array", "asarray"}
_NAN_TESTS = re.compile(r"is_?(nan|inf|finite)|\b(inf|nan)\b", re.IGNORECASE)
_LOGGING = re.compile(
    r"(?i)print|(^|[._])log(ger|ging|_(?!softmax|sigmoid|prob)|\.|$)|warn|write|postfix|description|add_scalar|format"
)
_ARITHMETIC = re.compile(
    r"(math|np|numpy|statistics)\..*|torch\.tensor|abs|all|any|bool|float|int|max|min|round|sum|list|enumerate|zip|sorted"
)
_CHEAP = {"append", "parameters", "mul_", "div_"}  # keeping a number, or clipping gradients by hand
_COLLECT = {"append", "extend", "add", "update"}
_SIZE_KEYWORDS = {"k", "size", "shape", "length", "output_size", "repeats", "num_samples"}
_TAKE_A_SIZE = set(
    "range view reshape zeros ones empty full rand randn arange narrow split chunk topk repeat expand pad"
    " new_zeros new_ones new_empty interpolate nonzero flatnonzero".split()
)
_SAY_NOTHING_OF_VALUES = {"shape", "size", "numel", "dim", "ndim", "dtype", "device", "requires_grad"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
WHOLE = -1


class Flow(NamedTuple):
    deciding_line: int | None
    returned: frozenset[int]  # the places that it takes in a returned tuple, or WHOLE


@functools.cache
def _parsed(file: str) -> dict[ast.AST, ast.AST]:
    """Map each node of the file to the function or module that it belongs to."""
    try:
        module = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return {}
    scopes: dict[ast.AST, ast.AST] = {module: module}
    for node in ast.walk(module):
        scopes |= dict.fromkeys(ast.iter_child_nodes(node), node if isinstance(node, _FUNCTIONS) else scopes[node])
    return scopes


def _spans(node: ast.AST, line: int) -> bool:
    return isinstance(node, ast.expr) and node.lineno <= line <= (node.end_lineno or node.lineno)


def _name_of(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _tests_for_nan(node: ast.AST) -> bool:
    if isinstance(node, ast.Compare):
        sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
        return sides[0] == sides[1] or any(map(_NAN_TESTS.search, sides))
    return isinstance(node, ast.Call) and bool(_NAN_TESTS.search(ast.unparse(node.func)))


def _does_work(node: ast.AST) -> bool:
    """Whether a branch does more than log, raise, or keep a number such as the best loss."""
    if isinstance(node, ast.Call):
        called = ast.unparse(node.func)
        if _name_of(node) in _CHEAP:
            return any(map(_does_work, node.args))
        return not (_LOGGING.search(called) or _ARITHMETIC.fullmatch(called) or _name_of(node) in _READS)
    if isinstance(node, ast.Break | ast.Continue | ast.Return | ast.MatMult):
        return True
    return not isinstance(node, ast.Raise) and any(map(_does_work, ast.iter_child_nodes(node)))


def _deciding_parts(node: ast.AST) -> list[ast.expr]:
    """The expressions of a node that choose what runs, or a size."""
    if isinstance(node, ast.While):
        return [node.test]
    if isinstance(node, ast.If | ast.IfExp):
        return (
            [node.test] if any(_does_work(part) for part in ast.iter_child_nodes(node) if part is not node.test) else []
        )
    if isinstance(node, ast.comprehension):
        return node.ifs
    if isinstance(node, ast.Call) and _name_of(node) == "where" and len(node.args) == 1:
        return node.args
    if isinstance(node, ast.Slice):
        return [part for part in (node.lower, node.upper, node.step) if part]
    if isinstance(node, ast.Call) and _name_of(node) in _TAKE_A_SIZE:
        first_is_a_tensor = ast.unparse(node.func).startswith(("torch.topk", "torch.split", "torch.chunk", "F."))
        sizes = node.args[:1] if _name_of(node) == "full" else node.args[first_is_a_tensor:]
        return [*sizes, *(keyword.value for keyword in node.keywords if keyword.arg in _SIZE_KEYWORDS)]
    return []


def _conditions_in(test: ast.expr) -> Iterator[ast.expr]:
    if isinstance(test, ast.BoolOp | ast.UnaryOp):
        for part in test.values if isinstance(test, ast.BoolOp) else [test.operand]:
            yield from _conditions_in(part)
    else:
        yield test


def _names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


class _Follower:
    """Finds the names that hold a value. It ignores the order of statements, so any assignment counts."""

    def __init__(self, scopes: dict[ast.AST, ast.AST]) -> None:
        self._scopes = scopes
        self.sources: set[ast.AST] = set()
        self._holders: set[tuple[ast.AST | None, str]] = set()
        self._collections: set[str] = set()  # lists and meters that it was added to
        self._filled: set[tuple[ast.AST | None, str]] = set()  # containers with it at an index that varies
        self._dict_keys: set[object] = set()  # under which it was put into any dict

    def _key(self, node: ast.AST) -> tuple[ast.AST | None, str]:
        """A name belongs to its function, and an attribute such as self.error to the whole file."""
        return self._scopes[node] if isinstance(node, ast.Name) else None, ast.unparse(node)

    def carries(self, node: ast.AST | None) -> bool:
        if node is None or node in self.sources:
            return node is not None
        if isinstance(node, ast.Name | ast.Attribute | ast.Subscript) and self._key(node) in self._holders:
            return True
        if isinstance(node, ast.Subscript | ast.Attribute) and self._key(node.value) in self._filled:
            return getattr(node, "attr", None) not in _SAY_NOTHING_OF_VALUES
        if (
            isinstance(node, ast.Subscript)
            and isinstance(node.slice, ast.Constant)
            and node.slice.value in self._dict_keys
        ):
            return True
        if self._is_taken_from_a_collection(node):
            return True
        if isinstance(node, ast.Attribute):
            return node.attr not in _SAY_NOTHING_OF_VALUES and self.carries(node.value)
        if isinstance(node, ast.Dict | ast.JoinedStr | ast.Lambda | ast.Constant | ast.Name):
            return False
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            return False
        parts = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call) and not _ARITHMETIC.fullmatch(ast.unparse(node.func)):
            parts = [node.func]
        return any(map(self.carries, parts)) and not _tests_for_nan(node)

    def _is_taken_from_a_collection(self, node: ast.AST) -> bool:
        """Whether a collection is empty, or how long it is, says nothing of the value."""
        if isinstance(node, ast.Call) and _ARITHMETIC.fullmatch(ast.unparse(node.func)):
            return any(ast.unparse(argument) in self._collections for argument in node.args)
        is_a_part = isinstance(node, ast.Subscript | ast.Attribute) and getattr(node, "attr", "") not in ("count", "n")
        return is_a_part and bool(self._collections) and ast.unparse(vars(node)["value"]) in self._collections

    def give(self, target: ast.AST) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for each in target.elts:
                self.give(each)
        else:
            self._holders.add(self._key(target))

    def _assign(self, target: ast.AST, value: ast.AST | None) -> None:
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._assign(*pair)
        elif self.carries(value):
            self.give(target)
            if isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Constant):
                self._filled.add(self._key(target.value))

    def _pass_arguments(self, call: ast.Call) -> None:
        given = {place: value for place, value in enumerate(call.args) if self.carries(value)}
        named = {keyword.arg for keyword in call.keywords if self.carries(keyword.value)}
        for function in self._scopes if given or named else ():
            if isinstance(function, ast.FunctionDef) and function.name == _name_of(call):
                names = [argument.arg for argument in function.args.args if argument.arg != "self"]
                self._holders |= {
                    (function, name) for place, name in enumerate(names) if place in given or name in named
                }

    def _step(self, node: ast.AST) -> None:
        if isinstance(node, ast.Assign):
            for target in node.targets:
                self._assign(target, node.value)
        elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr):
            self._assign(node.target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            self._assign(node.target, node.iter)
        elif isinstance(node, ast.Call):
            self._pass_arguments(node)
            if (
                isinstance(node.func, ast.Attribute)
                and node.func.attr in _COLLECT
                and any(map(self.carries, node.args))
            ):
                self._collections.add(ast.unparse(node.func.value))
            elif _name_of(node) == "dict":
                self._dict_keys |= {keyword.arg for keyword in node.keywords if self.carries(keyword.value)}
        elif isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            self._dict_keys |= {
                key.value for key, value in pairs if isinstance(key, ast.Constant) and self.carries(value)
            }
        elif isinstance(node, ast.If) and self.carries(node.test):  # it may set a flag, or count
            for each in (each for branch in (*node.body, *node.orelse) for each in ast.walk(branch)):
                if isinstance(getattr(each, "ctx", None), ast.Store):
                    self.give(each)

    def flow(self) -> Flow:
        while True:  # until a pass over the file finds nothing new
            before = len(self._holders), len(self._collections), len(self._dict_keys)
            for node in self._scopes:
                self._step(node)
            if before == (len(self._holders), len(self._collections), len(self._dict_keys)):
                break
        lines = [part.lineno for node in self._scopes for part in _deciding_parts(node) if self.carries(part)]
        returned: set[int] = set()
        for value in (node.value for node in self._scopes if isinstance(node, ast.Return)):
            places = enumerate(value.elts) if isinstance(value, ast.Tuple) else [(WHOLE, value)]
            returned |= {
                place for place, part in places if part and (self.carries(part) or self._key(part) in self._filled)
            }
        return Flow(min(lines, default=None), frozenset(returned))


def _implicit_reads(scopes: dict[ast.AST, ast.AST], line: int) -> set[ast.AST]:
    """Find where a tensor itself is a condition or a size.

    Beside a test for NaN, only tests of the same tensor count.
    """
    tests = [node.test for node in scopes if isinstance(node, ast.If | ast.IfExp) and _spans(node.test, line)]
    parts = [*tests, *(part for node in scopes for part in _deciding_parts(node) if _spans(part, line))]
    conditions = [condition for part in parts for condition in _conditions_in(part)]
    assignments = (node for node in scopes if isinstance(node, ast.Assign))
    flags = {ast.unparse(node.targets[0]) for node in assignments if any(map(_tests_for_nan, ast.walk(node.value)))}
    for_nan = [each for each in conditions if any(map(_tests_for_nan, ast.walk(each))) or _names_in(each) & flags]
    tested = {name for each in for_nan for name in _names_in(each)}
    return {each for each in conditions if each not in for_nan and (not for_nan or _names_in(each) & tested)}


@functools.cache
def follow_read(file: str, line: int, is_a_download: bool) -> Flow:
    """Follow a value from the line on which it became a number, or was copied to the host."""
    scopes = _parsed(file)
    follower = _Follower(scopes)
    calls = [node for node in scopes if isinstance(node, ast.Call) and _spans(node, line)]
    reads = [call for call in calls if _name_of(call) in _READS]
    if is_a_download:  # `item` on the copy is seen when it runs, but `tolist` and `numpy` are not
        scope = {scopes[call] for call in calls}
        if any(getattr(node, "attr", "") in ("tolist", "numpy") for node in scopes if scopes[node] in scope):
            follower.sources = {call for call in calls if _name_of(call) in ("cpu", "to", "tolist")}
    elif reads:
        follower.sources = {call for call in reads if not any(map(_tests_for_nan, ast.walk(call)))}
    else:
        follower.sources = _implicit_reads(scopes, line)
    return follower.flow() if follower.sources else Flow(None, frozenset())


@functools.cache
def follow_result(file: str, line: int, function: str, places: frozenset[int]) -> Flow:
    """Follow a value from the line that called `function`, which returns it in those places."""
    scopes = _parsed(file)
    follower = _Follower(scopes)
    calls = [node for node in scopes if isinstance(node, ast.Call) and _spans(node, line)]
    calls = [call for call in calls if _name_of(call) == function or function in ("forward", "__call__")]
    if WHOLE in places:
        follower.sources = set(calls)
    for node in scopes:
        if isinstance(node, ast.Assign) and node.value in calls and isinstance(node.targets[0], ast.Tuple):
            for place, target in enumerate(node.targets[0].elts):
                if place in places:
                    follower.give(target)
    return follower.flow()
