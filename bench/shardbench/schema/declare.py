"""Functions that declare a setting. The choice of function says whether the setting changes a step's work."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Literal, NoReturn, TypeVar

Auto = Literal["auto"]
AUTO: Final = "auto"
Source = Literal["measured", "predicted"]
_T = TypeVar("_T")
_U = TypeVar("_U")

# `auto` in the settings that a user asked for, and nothing once they are resolved.
if TYPE_CHECKING:
    import typing_extensions

    Pending = typing_extensions.TypeVar("Pending", bound=Auto, default=NoReturn, covariant=True)
else:
    Pending = TypeVar("Pending")


@dataclass(frozen=True)
class Effect:
    judged: Literal["as_set", "read_back", "engine_option", "not_work"]
    shows_in: tuple[str, ...] = ()  # what may differ as well, in analysis/fairness.py's names, when the key is swept

    @property
    def changes_work(self) -> bool:
        return self.judged in ("as_set", "read_back")


def _declare(default: Any, doc: str, effect: Effect, bounds: dict[str, float], sweeps: bool = True) -> Any:
    """A dataclass field for a setting. `bounds` are pydantic's `ge`, `gt`, `le` and `lt`."""
    return field(default=default, metadata={"doc": doc, "effect": effect, "sweeps": sweeps, "bounds": bounds})


def work(default: Any, doc: str, *shows_in: str, **bounds: float) -> Any:
    """A setting that changes the work. Cases that differ in it are compared fairly only if it was swept."""
    return _declare(default, doc, Effect("as_set", shows_in), bounds)


def read_back(default: Any, doc: str, *shows_in: str, **bounds: float) -> Any:
    """A setting that changes the work, and is judged by what really ran: the first of `shows_in`, if recorded."""
    return _declare(default, doc, Effect("read_back", shows_in), bounds)


def not_work(default: Any, doc: str, **bounds: float) -> Any:
    """A setting that names what is being compared, or only says how the work is measured."""
    return _declare(default, doc, Effect("not_work"), bounds)


def option(default: Any, doc: str, **bounds: float) -> Any:
    """A setting that says how one engine does the work."""
    return _declare(default, doc, Effect("engine_option"), bounds)


def placement_option(default: Any, doc: str, **bounds: float) -> Any:
    """An engine's option that decides what is offloaded."""
    return _declare(default, doc, Effect("engine_option", ("offload",)), bounds)


def of_the_run(default: Any, doc: str, **bounds: float) -> Any:
    """A setting of the whole run, which cannot be swept."""
    return _declare(default, doc, Effect("not_work"), bounds, sweeps=False)


def chosen(value: _T | Auto, otherwise: _U) -> _T | _U:
    """The value, or `otherwise` if it is `auto`."""
    return otherwise if value == AUTO else value


def resolved(value: _T | Auto) -> _T:
    assert value != AUTO, "this setting has not been resolved yet"
    return value
