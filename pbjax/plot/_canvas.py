"""What all figures share."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes


def axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """The caller's axes, or those of a new figure."""
    if ax is None:
        ax = plt.subplots(figsize=(6.8, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: object) -> str:
    """A user's text, which matplotlib must not read as mathematics."""
    return str(text).replace("$", r"\$")


def scale(values: np.ndarray, span: float) -> str:
    """A logarithmic scale for positive values that differ by more than a factor `span`."""
    finite = values[np.isfinite(values)]
    return "log" if finite.size and 0 < span * finite.min() < finite.max() else "linear"
