"""Figures of a training run, of a certificate and of a clustering, and what all figures share."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, Normalize
from matplotlib.ticker import MaxNLocator

from pbjax._numerics.rounding import digits
from pbjax._rows import column
from pbjax.certificates import Certificate
from pbjax.certificates._display import corrected_risk
from pbjax.certificates._record import is_bounded
from pbjax.certificates._theorems import THEOREMS
from pbjax.optimize import Fit

_COLOURS = {"empirical risk": "C0", "sampling": "C2", "complexity": "C1", "from Gibbs": "C4"}
_MOST_PIXELS, _MOST_NAMES, _MOST_LINES = 256, 30, 60


def trace(fit: Fit, *, ax: Axes | None = None) -> Axes:
    """Draw the objective of each training run by step, coloured by how the run ended.

    Args:
        fit: What `minimize` returned, for one run or for many under `vmap` or `sweep`.
        ax: Where to draw.
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"trace needs what minimize returns, got {type(fit).__name__}")
    ax, statuses = axes_or_new(ax), np.ravel(fit.status)
    traces = np.reshape(fit.trace, (len(statuses), -1))
    for k, (status, runs) in enumerate(zip(*np.unique(statuses, return_counts=True), strict=True)):
        label: str | None = f"{status} ({runs})" if len(statuses) > 1 else status
        for values in traces[statuses == status]:
            end = np.flatnonzero(np.isfinite(values))[-1:].tolist()
            style = {"marker": "o", "markersize": 4, "alpha": max(0.25, runs**-0.25)}
            ax.plot(values[: sum(end) + 1], color=f"C{k}", label=label, markevery=end, **style)
            label = None
    ax.set(xlabel="step", ylabel="objective", yscale=scale_for(traces, 20))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax


def certificate(
    certificates: Certificate | Mapping[str, Certificate], *, ax: Axes | None = None
) -> Axes:
    """Draw an upper bound as a bar, divided into its parts.

    The parts are the empirical risk; the correction if it was sampled; the complexity, which is all
    that the theorem adds; and the step from a Gibbs predictor to another, if there is one.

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
        if not is_bounded(c.loss_range) or getattr(THEOREMS.get(c.theorem), "risk_name", None):
            raise ValueError(f"a bar shows a bound on a mean in a finite range, unlike {c.theorem}")
    ax, legend = axes_or_new(ax, 1.3 + 0.45 * len(named)), {}
    for row, c in enumerate(named.values()):
        corrected = corrected_risk(c)
        gibbs = max(corrected, c.bound / c.factor)
        ends = np.minimum([c.loss_range[0], c.empirical_risk, corrected, gibbs, c.bound], c.bound)
        for (part, colour), (low, high) in zip(_COLOURS.items(), pairwise(ends), strict=True):
            if high > low:
                legend[part] = ax.barh(row, high - low, 0.6, low, color=colour, label=part)
        text = digits(c.bound, up=True) + (" (vacuous)" if c.vacuous else "")
        ax.annotate(text, (c.bound, row), (4, 0), textcoords="offset points", va="center")
    ax.set_yticks(range(len(named)), [*map(literal, named)])
    ax.tick_params(left=False)
    quantities = literal(", ".join(dict.fromkeys(c.quantity for c in named.values())))
    ax.set(xlabel=f"bound on the {quantities}", ylim=(len(named) - 0.5, -0.5))
    left = min(c.loss_range[0] for c in named.values())
    ax.set_xlim(left, left + 1.25 * (max(c.bound for c in named.values()) - left))
    parts = [legend[part] for part in _COLOURS if part in legend]
    ax.legend(handles=parts, frameon=False, ncols=4, loc="lower left", bbox_to_anchor=(0, 1))
    return ax


def reordered(model: Any, pairs: Any, ratings: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a table's observed entries, with the items sorted into their likeliest clusters.

    In a large table a pixel covers many entries, and shows their mean, or under the 0/1 loss their
    commonest label. Entries of items that the model never saw are left out.

    Args:
        model: A fitted `CoClustering` with two axes, or a `GraphClustering`.
        pairs: The entries' identifiers.
        ratings: Their values.
        ax: Where to draw.
    """
    if getattr(getattr(model, "cells_", None), "ndim", 0) != 3:
        raise TypeError("reordered needs a fitted CoClustering of two axes, or a GraphClustering")
    places, scale = model._places(pairs)[0], model._trained.predictor.scale
    values = scale.values(column("ratings", ratings, len(places)))
    places, values = places[known := (places >= 0).all(axis=1)], values[known]
    if not getattr(model, "directed", True):
        places, values = np.vstack([places, places[:, ::-1]]), np.tile(values, 2)

    ax, pixels, sizes = axes_or_new(ax, 5.0), [], []
    for axis, (ticks, line) in enumerate([(ax.yaxis, ax.axhline), (ax.xaxis, ax.axvline)]):
        side = axis % len(model.items_)
        order, borders = _sorted(model.assignments_[side], places[:, side], values)
        sizes.append(min(len(order), _MOST_PIXELS))
        pixels.append(np.argsort(order)[places[:, axis]] * sizes[-1] // len(order))
        for border in borders if len(borders) < _MOST_LINES else ():
            line(border, color="black", linewidth=0.6)
        if len(order) <= _MOST_NAMES:
            names = [literal(name)[:24] for name in model.items_[side][order]]
            ticks.set_ticks(np.arange(len(order)) + 0.5, names, rotation=90 * axis)

    flat, area = np.ravel_multi_index(pixels, sizes), sizes[0] * sizes[1]
    counts, labels = np.bincount(flat, minlength=area), scale.labels
    if scale.power:
        means = np.bincount(flat, values, area) / np.maximum(1, counts)
        shown, norm = labels[0] + (labels[-1] - labels[0]) * means, Normalize(labels[0], labels[-1])
    else:
        shown = np.argmax([np.bincount(flat[values == k], None, area) for k in scale.knots], axis=0)
        norm = BoundaryNorm(np.arange(len(labels) + 1) - 0.5, plt.colormaps["viridis"].N)
    extent = (0, len(model.items_[-1]), len(model.items_[0]), 0)
    image = np.where(counts > 0, shown, np.nan).reshape(sizes)
    drawn = ax.imshow(image, "viridis", norm, aspect="auto", interpolation="nearest", extent=extent)
    bar = ax.figure.colorbar(drawn, ax=ax, label=literal(getattr(ratings, "name", "rating")))
    if not scale.power:
        bar.set_ticks(range(len(labels)), labels=[*map(literal, labels)])
    rows, columns = map(literal, getattr(pairs, "columns", ("rows", "columns")))
    ax.set(ylabel=f"{rows}, by cluster", xlabel=f"{columns}, by cluster")
    return ax


def _sorted(
    assignments: np.ndarray, items: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Order the items by their cluster's mean value, then their own, and find the borders."""

    def means(groups: np.ndarray, size: int) -> np.ndarray:
        return np.bincount(groups, values, size) / np.maximum(1, np.bincount(groups, None, size))

    clusters, (n, k) = assignments.argmax(axis=1), assignments.shape
    order = np.lexsort((-means(items, n), clusters, -means(clusters[items], k)[clusters]))
    return order, 1 + np.flatnonzero(np.diff(clusters[order]))


def axes_or_new(ax: Axes | None, height: float = 4.0) -> Axes:
    """Return `ax`, or the axes of a new figure if it is None."""
    if ax is None:
        ax = plt.subplots(figsize=(6.8, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """Escape a user's text, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def scale_for(values: np.ndarray, span: float) -> str:
    """Choose "log" for positive values that differ by more than a factor `span`, else "linear"."""
    finite = values[np.isfinite(values)]
    return "log" if finite.size and 0 < span * finite.min() < finite.max() else "linear"
