"""Identify a bound's function, call it, and reduce its arguments to scalars for a certificate."""

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from pbjax import bounds
from pbjax._numerics.checks import FINITE, one_of, scalar
from pbjax.bounds._betting import Bet, bet_on_alphabet, bet_on_losses
from pbjax.bounds._pac_bayes_kl import lever_kl
from pbjax.certificates._theorems import CUSTOM, Bound, Named, Theorem, theorem_named

_ORDER = ("risk", "kl", "n", "delta")


def theorem_of(bound: Bound) -> Theorem:
    """Look up the `Theorem` for a bound's function, which may be wrapped in `functools.partial`."""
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
    """Return the name of a `bound=` argument. Raise if it is not in `names` or has options set."""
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
    """The names of a bound's required arguments other than risk, kl, n and delta."""
    return _arguments(bound).needed


def _arguments(bound: Bound) -> _Arguments:
    """Parse a bound's signature. If names are unfamiliar, the risk is first, and kl, n, δ last."""
    every = inspect.signature(bound).parameters.values()
    parameters = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    names = [p.name for p in parameters]
    required = [p.name for p in parameters if p.default is p.empty]
    positional = [p.name for p in parameters if p.kind != p.KEYWORD_ONLY]
    if (known := [k for k in positional if k in _ORDER]) != sorted(known, key=_ORDER.index):
        raise ValueError(f"a bound takes {', '.join(_ORDER)} in that order, not {', '.join(known)}")
    if preset := set(_ORDER) & set(unwrap(bound)[2]):
        raise ValueError(f"{min(preset)} is given to a bound, and cannot be set as its option")
    last = _ORDER[1:] if theorem_of(bound).kl_argument else _ORDER[2:]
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
    """Call `bound` with the arguments that its signature asks for. For `lever`, `kl` is its γ."""
    (usual, needed, optional), theorem = _arguments(bound), theorem_of(bound)
    if theorem.takes_losses:
        return bound(statistics["losses"], statistics["weights"], kl, delta)
    # One of ours records its options apart, but the user's own may give a statistic a default.
    allowed = needed + optional if theorem.is_custom else needed
    require_options(bound, given=statistics)
    if not set(needed) <= set(statistics) <= set(allowed):
        wanted = f"the statistics {needed}" if needed else "no further statistics"
        raise ValueError(f"{theorem.name} needs {wanted}, got {list(statistics)}")
    values = (risk, kl, n, delta) if theorem.kl_argument else (risk, n, delta)
    if not usual:
        return bound(*values)
    call = inspect.signature(bound).bind_partial()
    call.arguments.update(zip(usual, values, strict=True), **statistics)
    return bound(*call.args, **call.kwargs)


class BoundCall(NamedTuple):
    """A bound with its concrete arguments. A certificate records all but the function."""

    function: Callable[..., Any]
    risk: float
    kl: float
    n: int
    delta: float
    statistics: Named
    parameters: Named


def _summarise_bet(call: BoundCall) -> BoundCall:
    losses, weights = _arrays("coin_betting", call.statistics, "losses", "weights")
    bet = bet_on_losses(losses, weights, call.kl, call.delta)
    if len(losses) != call.n:
        raise ValueError(f"n is {call.n}, but the losses and weights give n = {len(losses)}")
    return _with_bet(call, bet)


def _summarise_alphabet(call: BoundCall) -> BoundCall:
    if set(call.parameters) != {"symbols"}:
        raise ValueError("finite_alphabet needs symbols set, with functools.partial")
    shares, losses = _arrays("finite_alphabet", call.statistics, "frequencies", "losses")
    bet = bet_on_alphabet(shares, losses, call.kl, call.n, call.delta, **call.parameters)
    return _with_bet(call, bet)


def _summarise_errors(call: BoundCall) -> BoundCall:
    if call.parameters:
        raise ValueError("give test_set's kl beside the risk, and not as an option")
    if not _is_count(call):
        raise ValueError("test_set needs a risk that is a count of errors over n")
    return call._replace(function=_test_set)


def _summarise_picks(call: BoundCall) -> BoundCall:
    if call.kl != 0 or not _is_count(call):
        raise ValueError("pick_to_learn needs kl = 0 and a risk that is a count of rows over n")
    return call._replace(function=_pick_to_learn)


def _summarise_localised(call: BoundCall) -> BoundCall:
    """Rewrite a call of `lever`, which takes γ, as one of `seeger` at the KL that γ implies."""
    gamma = scalar("gamma", call.kl, FINITE)
    kl = float(lever_kl(gamma, call.n, call.delta))
    return call._replace(function=bounds.seeger, kl=kl, parameters={"gamma": gamma})


def _arrays(theorem: str, statistics: Named, *names: str) -> list[np.ndarray]:
    if set(statistics) != set(names):
        raise ValueError(f"{theorem} needs the statistics {list(names)}")
    return [np.asarray(statistics[name], np.float64) for name in names]


def _with_bet(call: BoundCall, bet: Bet) -> BoundCall:
    if not math.isclose(bet.risk, call.risk, rel_tol=1e-4, abs_tol=1e-11):
        raise ValueError(f"risk is {call.risk}, but the statistics give risk = {bet.risk}")

    def bound(risk: Any, kl: Any, n: Any, delta: Any, centre: Any, stake: Any) -> Any:
        return bet._replace(centre=centre, stake=stake).bound()  # it holds kl, n and δ already

    figures = {"centre": max(call.risk, float(bet.centre)), "stake": bet.stake}
    return call._replace(function=bound, statistics=figures)


def _test_set(risk: Any, kl: Any, n: Any, delta: Any) -> Any:
    return bounds.test_set(jnp.round(risk * n), n, delta, kl=kl)


def _pick_to_learn(risk: Any, kl: Any, n: Any, delta: Any) -> Any:
    return bounds.pick_to_learn(jnp.round(risk * n), n, delta)


def _is_count(call: BoundCall) -> bool:
    return abs(call.risk * call.n - round(call.risk * call.n)) < 1e-3


SUMMARIES: dict[str, Callable[[BoundCall], BoundCall]] = {
    "alphabet": _summarise_alphabet,
    "bet": _summarise_bet,
    "errors": _summarise_errors,
    "localised": _summarise_localised,
    "picks": _summarise_picks,
}
