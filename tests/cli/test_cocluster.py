import json
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import pytest

from pbjax.estimators import CoClustering


@pytest.fixture
def ratings(tmp_path):
    pairs, stars = planted.sample()
    users, films = [f"={k}+1" for k in pairs[:, 0]], [f"{k:03}" for k in pairs[:, 1]]
    frame = pd.DataFrame({"stars": stars, "user": users, "film": films})
    frame.to_csv(tmp_path / "ratings.csv", index=False)
    return frame


RUN = "cocluster ratings.csv --row user --column film --value stars --clusters 3 2 --shape 30 20"


def test_a_run_saves_what_predict_and_verify_read(pbjax, ratings):
    pytest.importorskip("matplotlib")  # the command turns a failed import into its exit status
    run = pbjax(f"{RUN} --json --save model.pbjax --assignments clusters.csv --plot blocks.png")
    assert run.status == 0 and 0.3 < json.loads(run.out)["bound"] < 0.7
    assert "likeliest clusters number 3 × 2" in run.text
    assert Path("blocks.png").read_bytes().startswith(b"\x89PNG")
    clusters = pd.read_csv("clusters.csv", dtype={"item": str}).set_index("item").cluster
    assert clusters["'=0+1"] == clusters["'=3+1"] != clusters["'=1+1"]
    assert clusters["000"] == clusters["002"] != clusters["001"]
    assert pbjax("verify model.pbjax").status == 0

    for new in ("film,user\n001,=0+1\n000,=0+1\n000,new\n", "=0+1,001\n=0+1,000\nnew,000\n"):
        Path("new.csv").write_text(new)
        run = pbjax("predict model.pbjax new.csv")
        np.testing.assert_allclose(np.float64(run.out.split()[1:]), [5, 1, 3], atol=0.05)
        assert "1 row with an item that is new" in run.text


def test_a_model_from_python_predicts_for_whole_numbers_however_written(pbjax):
    model = CoClustering((3, 2), shape=(30, 20), beta=1, restarts=2, random_state=0)
    model.fit(*planted.sample()).save("model.pbjax")
    Path("new.csv").write_text("0.0,1\n1.0,1\n")
    predictions = np.float64(pbjax("predict model.pbjax new.csv").out.split()[1:])
    np.testing.assert_allclose(predictions, [5, 1], atol=0.05)
    Path("new.csv").write_text("user,film\nann,1\n")
    assert "the model knows whole numbers" in pbjax("predict model.pbjax new.csv").text


def test_entries_without_a_value_are_in_the_certificate_and_na_is_an_item(pbjax, ratings):
    ratings.loc[:2, "stars"] = None
    ratings.replace({"film": {"000": "NA"}}).to_csv("ratings.csv", index=False)
    assumptions = json.loads(pbjax(f"{RUN} --independent --json").out)["assumptions"]
    assert "the 3 rows without one" in assumptions[-1] and "by chance" in " ".join(assumptions)


def test_a_useless_bound_comes_with_advice(pbjax, ratings):
    ratings.assign(stars=ratings.stars.sample(frac=1, random_state=0).array).to_csv("ratings.csv")
    assert "--prior learned is usually far tighter" in pbjax(f"{RUN} --beta 1").text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--labels 1 2 3", "outside --labels 1 3"),
        ("--labels 1 5 --loss zero_one", "which is not among --labels"),
        ("--value film", "--row, --column and --value must differ"),
        ("--row stars --value user", "column 'user' holds text"),
        ("--shape 5 5", "(30, 20) different items, but (5, 5) are declared"),
        ("--clusters 3", "--clusters needs two numbers"),
        ("--graph directed", "--clusters needs one number with --graph"),
        ("--beta often", "'bound', 'validation'"),
        ("--plot blocks.doc", "--plot needs a name that ends in"),
        ("--save ratings.csv", "would overwrite the data"),
        ("--save x --assignments x", "need different files"),
    ],
)
def test_bad_input_gets_one_message(pbjax, ratings, options, message):
    run = pbjax(f"{RUN} {options}")
    assert run.status == 2 and message in run.text
