"""Where a certificate's bound comes from."""

import itertools
from collections.abc import Mapping

from matplotlib.axes import Axes

from pbjax._numerics.rounding import digits
from pbjax.certificates import Certificate
from pbjax.certificates._display import corrected_risk
from pbjax.plot import _canvas

_COLOURS = {"empirical risk": "C0", "sampling": "C2", "complexity": "C1", "from Gibbs": "C4"}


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
