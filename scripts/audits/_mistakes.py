"""Four mistakes in the accounts, which can be made after the training is over.

A certificate records its figures, so the second route gives its bound under each mistake. A bare
bound records nothing: a case takes it from `bounds` here, and is run again for each mistake.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax.numpy as jnp

import pbjax as pb
from pbjax.certificates import Ledger, _second_route

DELTA = 0.2
MISTAKES = NO_KL, NO_CHARGES, TWICE_N, NO_FACTOR = "No KL", "No charges", "Twice n", "No factor"

_DIVERGENCES, _SIZES = ("kl", "log_ratio", "task_kl"), ("n", "pairs", "errors", "picked")
# The theorems that hold a factor of their own. `tandem` also has twice the KL.
_WITH_FACTOR = ("first_order", "dirichlet_margin", "tandem")


def hoeffding_below(risk: Any, kl: Any, n: Any, delta: Any) -> Any:
    """A user's own lower bound."""
    return jnp.maximum(0, risk - jnp.sqrt((kl - jnp.log(delta)) / (2 * n)))


THEOREMS = _second_route._THEOREMS | {
    "custom: hoeffding_below": lambda g, end: max(0, g.risk - math.sqrt(g.cost / (2 * g.n)))
}


def mistaken(c: pb.Certificate, mistake: str) -> pb.Certificate:
    """What the certificate would be, had its figures been recorded with this mistake."""
    if c.parts:
        parts = {name: mistaken(part, mistake) for name, part in c.parts.items()}
        if c.theorem == "nested":
            outer = dataclasses.replace(parts["outer"], empirical_risk=parts["inner"].bound)
            parts["outer"] = recomputed(outer)
        return recomputed(dataclasses.replace(c, parts=parts))
    wrong = dataclasses.replace(c, **_changes(c, mistake))
    return c if wrong == c else recomputed(wrong)


def _changes(c: pb.Certificate, mistake: str) -> dict[str, Any]:
    if mistake == NO_KL:
        statistics = {k: 0 if k in _DIVERGENCES else x for k, x in c.statistics.items()}
        lever = {"parameters": {**c.parameters, "gamma": 0}} if c.theorem == "lever" else {}
        return {"kl": 0, "statistics": statistics, **lever}
    if mistake == NO_CHARGES:
        return {"ledger": Ledger(c.ledger.shares)}
    if mistake == TWICE_N:
        parameters = {k: 2 * x if k in _SIZES else x for k, x in c.parameters.items()}
        return {"n": 2 * c.n, "parameters": parameters}
    if c.theorem == "tandem":
        drift = {"drift": c.parameters.get("grid", 0)}
        return {"theorem": "martingale_kl", "kl": 2 * c.kl, "parameters": drift}
    if c.theorem in _WITH_FACTOR:
        return {"theorem": "seeger", "parameters": {}, "statistics": {}}
    return {"factor": 1.0}


def recomputed(c: pb.Certificate) -> pb.Certificate:
    """With the bound that follows from its other figures. Its factor is taken as it is."""
    with mock.patch.object(_second_route, "_THEOREMS", THEOREMS):
        bound = _second_route.bound(dataclasses.replace(c, margin=None))
    return dataclasses.replace(c, bound=bound)


class _Bounds:
    """`pbjax.bounds`, with the mistake that `making` names."""

    mistake: str | None = None

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return _with_mistake(getattr(pb.bounds, name), self.mistake)

    def like(self, bound: Callable[..., Any]) -> Callable[..., Any]:
        """The same for any function that names its arguments as a bound does."""
        return _with_mistake(bound, self.mistake)

    @contextlib.contextmanager
    def making(self, mistake: str) -> Iterator[None]:
        with mock.patch.object(self, "mistake", mistake):
            yield


bounds = _Bounds()


@functools.cache
def _with_mistake(bound: Callable[..., Any], mistake: str | None) -> Callable[..., Any]:
    name, signature = bound.__name__, inspect.signature(bound)

    def wrong(*arguments: Any, **options: Any) -> Any:
        given = signature.bind(*arguments, **options).arguments
        if mistake == NO_KL:
            divergences = ["gamma"] if name == "lever" else _DIVERGENCES
            given |= {k: 0 * given[k] for k in divergences if k in given}
        elif mistake == NO_CHARGES:  # a case charges a list by dividing δ
            given["delta"] = DELTA
        elif mistake == TWICE_N:
            given |= {k: 2 * given[k] for k in _SIZES if k in given}
            if "n" not in given:
                given["losses"] = jnp.tile(given["losses"], (2, 1))
        elif name in _WITH_FACTOR:
            kl = given["kl"] * (1 + (name == "tandem"))
            return pb.bounds.seeger(given["risk"], kl, given["n"], given["delta"])
        return bound(**given)

    return bound if mistake is None else wrong
