"""Print the SVM tables of the PAC-Bayes tutorial beside pbjax's own results.

The whole table takes about three hours of one core. Splits run side by side on all cores.
"""

import argparse
from pathlib import Path

import pandas as pd
from joblib import Parallel, delayed
from scipy.stats import gmean

from benchmarks import published
from benchmarks.datasets import DELTA, SOURCES, load
from benchmarks.measure import at_most
from benchmarks.methods import METHODS, Trial

TARGETS = {"digits": 0.025, "waveform": 0.118, "pima": 0.335, "ringnorm": 0.022, "spam": 0.096}
TITLES = {
    "bound": "Bound on the Gibbs risk (hold-out: on the SVM itself)",
    "error": "Test error of the posterior's mean (learned and sequential: of the Gibbs predictor)",
    "KL": "KL",
    "at prior": "Bound with the posterior left at the learned prior's mean",
}


def run(name: str, folder: Path | None, seed: int, methods: list[str]) -> list[dict[str, object]]:
    trial = Trial(*load(name, folder), seed)
    return [{"set": name, "method": method, **METHODS[method](trial)} for method in methods]


def table(figure: str, ours: pd.DataFrame) -> str:
    """A Markdown table, with the tutorial's figure in brackets where it has one."""
    theirs = {"bound": published.BOUNDS, "error": published.ERRORS}.get(figure, {})
    lines = [["", *ours.columns], ["---"] * (1 + len(ours.columns))]
    for method, row in ours.dropna(how="all").iterrows():
        cells = [f"{value:.{1 if figure == 'KL' else 4}f}" for value in row]
        if method in theirs:
            by_set = dict(zip(SOURCES, theirs[method], strict=True))
            cells = [f"{cell} ({by_set[name]:.3f})" for cell, name in zip(cells, ours, strict=True)]
        lines.append([method, *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def judge(bounds: pd.DataFrame) -> None:
    methods = set(bounds.index)
    if "sequential" in methods:
        for name, bound in bounds.loc["sequential"].items():
            at_most(f"sequential on {name}", bound, TARGETS[name])
    if {"sequential", "hold-out"} <= methods:
        ratio = gmean(bounds.loc["sequential"] / bounds.loc["hold-out"])
        at_most("sequential over hold-out, geometric mean", ratio, 1)
    if {"kl descent", "PAC"} <= methods:
        at_most(
            "kl descent over PAC, worst set", max(bounds.loc["kl descent"] / bounds.loc["PAC"]), 1
        )


def report(results: pd.DataFrame) -> None:
    means = results.groupby(["method", "set"]).mean()
    order = results["method"].unique(), results["set"].unique()
    tables = {figure: means[figure].unstack().loc[order] for figure in means}

    print(
        "Each split's bound is a certificate: its choices are charged, and no scaling saw its rows."
    )
    print("Seldin et al.'s, in brackets, are NO CERTIFICATES: the choice of C and σ is uncharged.")
    for figure in (figure for figure in TITLES if figure in tables):
        print(f"\n{TITLES[figure]}\n\n{table(figure, tables[figure])}")
    if "bound" in tables:
        print()
        judge(tables["bound"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of the data sets; else they download")
    parser.add_argument("--splits", type=int, default=10)
    parser.add_argument("--sets", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    a = parser.parse_args()
    jobs = [
        delayed(run)(name, a.data, seed, a.methods) for seed in range(a.splits) for name in a.sets
    ]
    results = pd.DataFrame([row for rows in Parallel(-1, verbose=10)(jobs) for row in rows])
    print(f"Means of {a.splits} random 80/20 splits, at δ = {DELTA}.")
    report(results)


if __name__ == "__main__":
    main()
