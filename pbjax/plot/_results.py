"""Figures of one result: the steps of a training, and the parts of a certificate's bound."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pbjax._numerics.rounding import digits
from pbjax.certificates import Certificate
from pbjax.certificates._display import corrected_risk
from pbjax.certificates._record import is_bounded
from pbjax.certificates._theorems import THEOREMS
from pbjax.optimize import Fit
from pbjax.plot import _canvas

_COLOURS = {"empirical risk": "C0", "sampling": "C2", "complexity": "C1", "from Gibbs": "C4"}


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """One line for each run, coloured by how it ended, with a dot at its end.

    Args:
        fit: What `minimize` returned, for one run or for many under `vmap` or `sweep`.
        ax: Where to draw.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"trace needs what minimize returns, got {type(fit).__name__}")
    ax, statuses = _canvas.axes(ax), np.ravel(fit.status)
    traces = np.reshape(fit.trace, (len(statuses), -1))
    for k, (status, runs) in enumerate(zip(*np.unique(statuses, return_counts=True), strict=True)):
        label: str | None = f"{status} ({runs})" if len(statuses) > 1 else status
        for values in traces[statuses == status]:
            end = np.flatnonzero(np.isfinite(values))[-1:].tolist()
            style = {"marker": "o", "markersize": 4, "alpha": max(0.25, runs**-0.25)}
            ax.plot(values[: sum(end) + 1], color=f"C{k}", label=label, markevery=end, **style)
            label = None
    ax.set(xlabel="step", ylabel="objective", yscale=_canvas.scale(traces, 20))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def certificate(
    certificates: Certificate | Mapping[str, Certificate], *, ax: Axes | None = None
) -> Axes:
    """A bar as long as an upper bound, in parts.

    They are the empirical risk; the correction if it was sampled; the complexity, which is all that
    the theorem adds; and the step from a Gibbs predictor to another, if there is one.

    Args:
        certificates: One, or several by name.
        ax: Where to draw.
    """
    named = dict(certificates) if isinstance(certificates, Mapping) else {"": certificates}
    if not named or not all(isinstance(c, Certificate) for c in named.values()):
        raise TypeError("certificate needs a Certificate, or a dictionary of them by name")
    if any(c.side != "upper" for c in named.values()):
        raise ValueError("only an upper bound is a sum of parts")
    for c in named.values():
        if not is_bounded(c.loss_range) or (
            c.theorem in THEOREMS and THEOREMS[c.theorem].risk_name
        ):
            raise ValueError(f"a bar shows a bound on a mean in a finite range, unlike {c.theorem}")
    ax, legend = _canvas.axes(ax, 1.3 + 0.45 * len(named)), {}
    for row, c in enumerate(named.values()):
        for part, (start, end) in zip(_COLOURS, itertools.pairwise(_ends(c)), strict=True):
            if end > start:
                bar = ax.barh(row, end - start, 0.6, start, color=_COLOURS[part], label=part)
                legend[part] = bar
        text = digits(c.bound, up=True) + (" (vacuous)" if c.vacuous else "")
        ax.annotate(text, (c.bound, row), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(named)), [*map(_canvas.literal, named)])
    ax.tick_params(left=False)
    quantities = _canvas.literal(", ".join(dict.fromkeys(c.quantity for c in named.values())))
    ax.set(xlabel=f"bound on the {quantities}", ylim=(len(named) - 0.5, -0.5))
    left = min(c.loss_range[0] for c in named.values())
    ax.set_xlim(left, left + 1.25 * (max(c.bound for c in named.values()) - left))
    parts = [legend[part] for part in _COLOURS if part in legend]
    ax.legend(handles=parts, frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def _ends(c: Certificate) -> list[float]:
    low, corrected = c.loss_range[0], corrected_risk(c)
    ends = [low, c.empirical_risk, corrected, max(corrected, c.bound / c.factor), c.bound]
    return [min(end, c.bound) for end in ends]
