"""The bare bounds, each at one point where every argument matters."""

import inspect
import math
import re

import numpy as np

import pbjax as pb
from accounts.clusterings import largest_mean, shtarkov
from audits._mistakes import DELTA, THEOREMS, bounds
from audits.inequalities import pinsker
from pbjax.certificates._second_route.tools import Given
from pbjax.models.density import alphabet_radius

FUNCTIONS = {name: getattr(pb.bounds, name) for name in pb.bounds.__all__}
FUNCTIONS |= {"alphabet_radius": alphabet_radius, "comparator_inverse": pinsker}

RISK, KL, N, SURPRISE = 0.1, 3.0, 1000, math.log(4 / DELTA)
SHARES, LOSSES = np.array([0.85, 0.1, 0.05]), np.array([0, 0.5, 1])
USUAL = {"risk": RISK, "kl": KL, "n": N, "delta": DELTA / 4, "errors": 100, "picked": 100}
USUAL |= {"frequencies": SHARES, "losses": LOSSES, "weights": np.ones(1)}
FURTHER = {"variance": 0.05, "second_moment": 0.05, "curvature": 0.04, "excess": 0.02, "hits": 0.3}
FURTHER |= {"tandem": 0.03, "disagreement": 0.15, "log_ratio": 3.0, "task_kl": 1.0, "gamma": 30.0}
FURTHER |= {"concentration": 20.0, "beta": 1e-9, "lam": 0.3, "rows": 20, "symbols": 3}
FURTHER |= {"tail": 0.5, "threshold": 0.2, "unlabelled": 500}
# A quantile's bound is its threshold or ∞, and this tail lies just short of the former.
CHANGED = {
    "quantile": {"tail": 0.145},
    "coin_betting": {"losses": np.repeat(LOSSES, [850, 100, 50])[:, None]},
}


def bound_in(procedure):
    """The rows of a bare bound begin with its name."""
    match = re.match(r"`(?:bounds\.)?(\w+)`(,|$)", procedure)
    return match[1] if match and match[1] in FUNCTIONS else None


def worked_out(name):
    """A function that calls the bound, with any mistake that is being made, and the right value."""
    parameters = inspect.signature(FUNCTIONS[name]).parameters
    known = USUAL | FURTHER | CHANGED.get(name, {})
    given = {
        k: known[k] for k, parameter in parameters.items() if parameter.default is parameter.empty
    }
    given |= {"kl": KL} if "kl" in parameters else {}
    point = Given(RISK, given.get("kl", 0), N, SURPRISE)
    of_alphabet = (KL + math.log(shtarkov(3, N)) + SURPRISE) / N

    def by_second_route():
        further = {k: x for k, x in given.items() if k not in USUAL}
        return THEOREMS[name](point, **further, **({"end": 0} if name == "log_smoothing" else {}))

    expected = {
        "alphabet_radius": lambda: of_alphabet,
        "coin_betting": lambda: largest_mean(
            SHARES, LOSSES, (KL + math.log(math.pi * (N + 0.25)) / 2 + SURPRISE) / N
        ),
        "comparator_inverse": lambda: THEOREMS["mcallester"](point, moment="2sqrt(n)"),
        "finite_alphabet": lambda: largest_mean(SHARES, LOSSES, of_alphabet),
        "seeger_objective": lambda: -math.log1p(-THEOREMS["seeger"](point)),
        "variance": lambda: THEOREMS["variance"](point._replace(risk=given["variance"])),
    }.get(name, by_second_route)()
    return lambda: float(bounds.like(FUNCTIONS[name])(**given)), expected
