"""Co-clustering on MovieLens 100K: the certified and the test error, against β and as chosen.

The data are GroupLens's (F. M. Harper and J. A. Konstan, 2015), and may not be redistributed. The
file is u.data, with or without a header. Its five consecutive fifths are the standard test folds.
Nothing is chosen on a test fold.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from pbjax.data import DataError, read_table
from pbjax.estimators import CoClustering
from pbjax.storage import replacing

SHAPE, FOLDS = (943, 1682), 5
SIZES = {"13x6": (13, 6), "50x50": (50, 50), "283x283": (283, 283)}
BETAS = 2.0 ** np.arange(-3, 5)
# The rule for the starts shapes a learned prior, and was tuned on some of these ratings. So it is
# charged as one of 100.
LEARNED: dict[str, Any] = {"prior": "learned", "delta": 0.05 / 100}
CHOSEN = {
    "β by validation": {"beta": "validation"},
    "β by the median's validation": {"beta": "validation", "predictor": "median"},
    "β by the bound": {},
    "β by the kl bound": {"bound": "seeger"},
    "learned prior": LEARNED,
    "learned prior's median": LEARNED | {"predictor": "median"},
}
CURVES = {"certified": "certified", "gibbs": "test", "median": "test, median", "train": "training"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="FILE")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--folds", type=int, choices=range(1, FOLDS + 1), default=FOLDS)
    parser.add_argument("--figure", type=Path, default=Path("movielens.png"), metavar="PNG")
    arguments = parser.parse_args()
    try:
        frame = read_table(arguments.data).frame
    except DataError as error:
        parser.error(str(error))
    if len(frame) != 100_000 or frame.shape[1] < 3:
        parser.error(f"{arguments.data} does not hold 100,000 rows of user, film and rating")
    pairs, ratings = frame.iloc[:, :2].to_numpy(), frame.iloc[:, 2].to_numpy()
    folds = np.arange(len(frame)) * FOLDS // len(frame)
    print(f"Always predicting 4 errs by {abs(ratings - 4).mean():.4f}.")

    def measure(size: str, **settings: Any) -> pd.Series:
        model = CoClustering(SIZES[size], shape=SHAPE, **{"predictor": "gibbs"} | settings)
        found = [
            errors(model.set_params(random_state=k), pairs, ratings, folds == k)
            for k in range(arguments.folds)
        ]
        return pd.DataFrame(found, dtype=float).mean()

    curves = {}
    for size in arguments.sizes:
        # At 283 × 283 each way takes minutes, and only the test error is of interest.
        ways = list(CHOSEN)[: 1 if size == "283x283" else None]
        report(f"{size} clusters", {way: measure(size, **CHOSEN[way]) for way in ways})
        rows = {beta: measure(size, beta=beta, restarts=1) for beta in BETAS}
        curves[size] = report(f"{size} clusters, one run at each β", rows)
    draw(curves, arguments.figure)


def errors(
    model: CoClustering, pairs: np.ndarray, ratings: np.ndarray, is_test: np.ndarray
) -> dict[str, float | None]:
    """Fit outside one fold. The Gibbs predictor's test error is its expectation."""
    certificate = model.fit(pairs[~is_test], ratings[~is_test]).certificate_
    chances, truth, scale = model.predict_proba(pairs[is_test]), ratings[is_test], model.scale_
    return {
        "beta": model.beta_,
        "train": certificate.empirical_risk,
        "gibbs": np.vdot(chances, abs(truth[:, None] - scale)) / len(truth),
        "mean": abs(truth - chances @ scale).mean(),
        "median": abs(truth - scale[np.argmax(chances.cumsum(axis=1) >= 0.5, axis=1)]).mean(),
        "kl": certificate.kl,
        "certified": certificate.bound,
        "untrained": model.untrained_bound_,
        "holdout": model.holdout_ and model.holdout_.bound,
    }


def report(title: str, rows: dict[Any, pd.Series]) -> pd.DataFrame:
    table = pd.DataFrame(rows).T.dropna(axis=1, how="all")
    print(f"\n{title}\n{table.to_string(float_format='{:.4f}'.format, na_rep='')}", flush=True)
    return table


def draw(curves: dict[str, pd.DataFrame], path: Path) -> None:
    """For each size, all curves above, and the test errors enlarged below."""
    figure, axes = plt.subplots(
        2,
        len(curves),
        figsize=(4 * len(curves), 6),
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    for (whole, detail), (size, table) in zip(axes.T, curves.items(), strict=True):
        for k, (column, label) in enumerate(CURVES.items()):
            for ax in (whole, detail) if label.startswith("test") else (whole,):
                ax.plot(table.index, table[column], "o-", color=f"C{k}", label=label, markersize=3)
        whole.set(title=f"{size.replace('x', ' × ')} clusters", ylabel="mean absolute error")
        detail.set(xlabel="β", xscale="log", ylabel="mean absolute error")
    axes[0, 0].legend(frameon=False)
    with replacing(path) as file:
        figure.savefig(file, format="png", dpi=120)
    print(f"\nDrew {path}.")


if __name__ == "__main__":
    main()
