"""Recognising the function of a bound, and calling it whatever its signature."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pbjax import bounds
from pbjax._numerics.checks import one_of
from pbjax.certificates._theorems import CUSTOM, Bound, Theorem, theorem_named

_ORDER = ("risk", "kl", "n", "delta")


def theorem_of(bound: Bound) -> Theorem:
    """The record of a bound, which may be wrapped in `functools.partial`."""
    return theorem_named(unwrap(bound)[0])


def as_function(bound: str | Bound) -> Bound:
    """The function for a `bound=` argument, which may also be a name in `pbjax.bounds`."""
    if isinstance(bound, str):
        one_of("bound", bound, bounds.__all__)
        return getattr(bounds, bound)
    if not callable(bound):
        raise TypeError(f"bound must be a function such as pbjax.bounds.seeger, got {bound!r}")
    return bound


def name_among(bound: str | Bound, names: Collection[str]) -> str:
    """The name for a `bound=` argument that must be one of a few, without options."""
    theorem, _, options = (
        (bound, None, {}) if isinstance(bound, str) else unwrap(as_function(bound))
    )
    one_of("bound", theorem, names)
    if options:
        raise ValueError(f"{theorem} takes no options here, got {min(options)!r}")
    return theorem


def unwrap(bound: Bound) -> tuple[str, Bound, dict[str, Any]]:
    """The theorem's name, the function inside a `functools.partial`, and the options set."""
    options: dict[str, Any] = {}
    # Python merges a partial of a partial only if the inner one has no attributes.
    while isinstance(bound, functools.partial) and not bound.args:
        options, bound = bound.keywords | options, bound.func
    options = {name: value for name, value in options.items() if value is not None}
    name = getattr(bound, "__name__", type(bound).__name__)
    is_ours = name in bounds.__all__ and getattr(bounds, name) is bound
    return name if is_ours else CUSTOM + name, bound, options


class _Arguments(NamedTuple):
    """The names of a bound's arguments. All are empty if its signature does not tell them.

    Attributes:
        usual: What it calls risk, kl, n and delta.
        needed: The other arguments without a default, which are its statistics.
        optional: The other arguments with one.
    """

    usual: list[str]
    needed: list[str]
    optional: list[str]


def statistic_names(bound: Bound) -> list[str]:
    """What a bound needs beside the usual risk, kl, n and delta."""
    return _arguments(bound).needed


def _arguments(bound: Bound) -> _Arguments:
    is_ours = getattr(bounds, getattr(bound, "__name__", ""), None) is bound
    return _remembered_arguments(bound) if is_ours else _read_arguments(bound)


def _read_arguments(bound: Bound) -> _Arguments:
    """A bound that has its own names for the usual four takes the risk first, and the rest last."""
    every = inspect.signature(bound).parameters.values()
    parameters = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in parameters]
    required = [p.name for p in parameters if p.default is p.empty]
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    if (known := [k for k in positional if k in _ORDER]) != sorted(known, key=_ORDER.index):
        raise ValueError(f"a bound takes {', '.join(_ORDER)} in that order, not {', '.join(known)}")
    if preset := set(_ORDER) & set(unwrap(bound)[2]):
        raise ValueError(f"{min(preset)} is given to a bound, and cannot be set as its option")
    last = _ORDER[2:] if _takes_no_kl(bound) else _ORDER[1:]
    if set(last) <= set(names[1:]):
        usual = ["risk" if "risk" in names else names[0], *last]
    else:
        leading = [name for name in positional if name in _ORDER or name in required]
        if "delta" in leading:
            leading = leading[: leading.index("delta") + 1]
        if len(leading) <= len(last):
            return _Arguments([], [], [])
        usual = [leading[0], *leading[-len(last) :]]
    needed = [name for name in required if name not in usual]
    return _Arguments(usual, needed, [name for name in names if name not in (*usual, *needed)])


_remembered_arguments = functools.cache(_read_arguments)


def _takes_no_kl(bound: Bound) -> bool:
    return theorem_of(bound).kl_argument is None


def require_options(bound: Bound, *, given: Collection[str] = ()) -> None:
    """Raise if one of our bounds lacks an option that has no default."""
    theorem = theorem_of(bound)
    unset = set(statistic_names(bound)) - {*theorem.statistics, *given}
    if unset and not (theorem.is_custom or theorem.takes_counts_or_arrays):
        options = ", ".join(f"{name}=…" for name in sorted(unset))
        call = f"functools.partial(pbjax.bounds.{theorem.name}, {options})"
        raise ValueError(f"set the option {min(unset)}: {call}")


def evaluate(
    bound: Bound, risk: Any, kl: Any, n: Any, delta: Any, statistics: Mapping[str, Any]
) -> Any:
    """Any bound on summary statistics, from the same arguments. For `lever`, `kl` is its γ."""
    (usual, needed, optional), theorem = _arguments(bound), theorem_of(bound)
    if theorem.takes_losses:
        return bound(statistics["losses"], statistics["weights"], kl, delta)
    # One of ours records its options apart, but the user's own may give a statistic a default.
    allowed = needed + optional if theorem.is_custom else needed
    require_options(bound, given=statistics)
    if not set(needed) <= set(statistics) <= set(allowed):
        wanted = f"the statistics {needed}" if needed else "no further statistics"
        raise ValueError(f"{theorem.name} needs {wanted}, got {list(statistics)}")
    values = (risk, n, delta) if _takes_no_kl(bound) else (risk, kl, n, delta)
    if not usual:
        return bound(*values)
    call = inspect.signature(bound).bind_partial()
    call.arguments.update(zip(usual, values, strict=True), **statistics)
    return bound(*call.args, **call.kwargs)
