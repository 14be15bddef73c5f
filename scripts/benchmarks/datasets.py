"""The tutorial's five data sets, with labels of ±1."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import fetch_openml

# The file in a data folder, and the OpenML id to download in its place.
SOURCES = {
    "digits": ("optdigits", 28),
    "waveform": ("waveform", 60),
    "pima": ("pima", 37),
    "ringnorm": ("ringnorm", 1496),
    "spam": ("spambase", 44),
}
DELTA = 0.01


def load(name: str, folder: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Digits are odd against even, and waveforms class 1 against the other two."""
    file, number = SOURCES[name]
    if folder is None:
        X, labels = fetch_openml(data_id=number, return_X_y=True, as_frame=False)
        # OpenML has the version of waveform with 19 more columns, which are pure noise.
        X = X[:, :21] if name == "waveform" else X
    else:
        frame = pd.read_csv(folder / f"{file}.csv.gz")
        X, labels = frame.drop(columns="label").to_numpy(), frame["label"].to_numpy()
    codes = np.unique(labels, return_inverse=True)[1]
    return X.astype(float), np.where((codes % 2 if name == "digits" else codes) == 1, 1, -1)


def split(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A random 80% of the rows, in random order, and the rest. It is not stratified."""
    order = np.random.default_rng(seed).permutation(rows)
    return order[: round(0.8 * rows)], order[round(0.8 * rows) :]
