from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from pbjax.cli import main


@pytest.fixture
def pbjax(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder. `text` is all of its output, unwrapped."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as end:
            status = end.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err, text=" ".join((out + err).split()))

    return run


@pytest.fixture
def frame(tmp_path):
    """A table, which is also in data.csv."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "größe": rng.normal(size=200).round(3),
            "code": rng.choice(["01", "02", "x", "y", "z"], 200),
            "weight": np.where(rng.random(200) < 0.1, np.nan, rng.random(200).round(2)),
        }
    )
    frame["label"] = np.where((frame["größe"] > 0) ^ (frame.code == "01"), "yes", "no")
    frame.to_csv(tmp_path / "data.csv", index=False)
    return frame
