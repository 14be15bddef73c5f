import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pbjax import load
from pbjax.estimators import PACBayesClassifier


def test_columns_are_matched_by_name_or_else_by_position(pbjax, frame):
    assert pbjax("certify data.csv --save model").status == 0
    rows = frame[frame.code.isin(["01", "02"])]  # alone, these codes would be read as numbers
    features = rows.drop(columns="label")
    expected = ["prediction", *PACBayesClassifier.load("model").predict(features)]
    assert np.mean(expected[1:] == rows.label) > 0.9
    for table, header in [
        (rows, True),
        (features.iloc[:, ::-1].assign(extra=1).rename(columns=str.title), True),
        (rows, False),
        (features, False),
    ]:
        table.to_csv("new.csv", index=False, header=header)
        assert pbjax("predict model new.csv").out.split() == expected

    features.drop(columns="weight").to_csv("new.csv", index=False)
    assert "the file lacks: 'weight'" in pbjax("predict model new.csv").err
    features.drop(columns="weight").to_csv("new.csv", index=False, header=False)
    assert "has 2 columns to match by position, not 3 or 4" in pbjax("predict model new.csv").err


def test_a_model_from_python_works_and_its_labels_stay_text(pbjax):
    labels = np.array(["=1+1", "-1", "@a,b"])[np.arange(90) % 3]
    PACBayesClassifier(random_state=0).fit(np.arange(90)[:, None] % 3, labels).save("model")
    Path("new.csv").write_text("0\n1\n2\n")
    assert pbjax("predict model new.csv").out == "prediction\n'=1+1\n-1\n\"'@a,b\"\n"


def test_a_model_of_format_1_predicts_and_verifies(pbjax, frozen):
    run = pbjax(f"predict {frozen / 'model-v1.pbjax'} {frozen / 'model-v1.csv'}")
    assert run.out.split()[1:] == list(pd.read_csv(frozen / "model-v1.csv").label)
    assert pbjax(f"verify {frozen / 'model-v1.pbjax'}").status == 0


def test_verify_accepts_a_certificate_and_catches_an_edit(pbjax, frame):
    Path("good.json").write_text(text := pbjax("certify data.csv --json").out)
    run = pbjax("verify good.json")
    assert run.status == 0 and "verified" in run.out
    Path("edited.json").write_text(json.dumps(json.loads(text) | {"n": 1000}))
    run = pbjax("verify edited.json")
    assert run.status == 1 and run.out.startswith("failed") and "With probability" not in run.out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("verify data.csv", "not a certificate"),
        ("verify absent.json", "absent.json: No such file"),
        ("predict data.csv data.csv", "not a pbjax model"),
        ("predict absent data.csv", "absent: No such file"),
        ("", "required"),
    ],
)
def test_a_wrong_file_gets_one_line(pbjax, frame, line, message):
    run = pbjax(line)
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert message in run.err


def test_categories_are_recognised_however_a_reader_typed_them(pbjax):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"code": rng.choice([1, 2, np.nan], 200), "flag": rng.random(200) < 0.5})
    rows["label"] = np.where((rows.code == 1) ^ rows.flag, "a", "b")
    Path("rows.csv").write_text(rows.to_csv(index=False).replace("True", "TRUE"))
    typed = rows[["code", "flag"]].astype({"code": "category"})
    PACBayesClassifier(random_state=0).fit(typed, rows.label).save("model")
    assert pbjax("predict model rows.csv").out.split()[1:] == list(rows.label)
    pbjax("certify rows.csv --save model")
    assert PACBayesClassifier.load("model").score(rows[["code", "flag"]], rows.label) == 1


def test_an_ambiguous_layout_is_refused_and_a_clear_one_reported(pbjax, frame):
    pbjax("certify data.csv --drop 1 --save model")
    frame.iloc[:, 1:].to_csv("new.csv", index=False, header=False)
    assert "may lack the target or the dropped columns" in pbjax("predict model new.csv").err
    Path("new.csv").write_text("x,0.5\n,\ny,0.1\n")
    run = pbjax("predict model new.csv")
    rows = pd.DataFrame({"code": ["x", None, "y"], "weight": [0.5, None, 0.1]})
    assert run.out.split()[1:] == list(load("model").predict(rows))
    assert "'1', '2' stand for 'code', 'weight'" in run.text


def test_a_strange_header_is_not_predicted_as_a_row(pbjax, frame):
    pbjax("certify data.csv --drop 1 --drop 3 --save model")
    Path("new.csv").write_text("kind\nx\ny\nx\n")
    run = pbjax("predict model new.csv")
    assert (run.status, run.out) == (2, "")


@pytest.mark.slow
def test_predictions_are_utf_8_in_any_locale(tmp_path):
    X = np.arange(40)[:, None] % 2
    PACBayesClassifier(random_state=0).fit(X, np.where(X[:, 0], "好", "é")).save(tmp_path / "model")
    (tmp_path / "new.csv").write_text("0\n1\n")
    line = [sys.executable, "-m", "pbjax", "predict", "model", "new.csv"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    run = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert run.stdout.decode().split() == ["prediction", "é", "好"]


def test_verify_reads_a_saved_network(pbjax, frozen):
    run = pbjax(f"verify {frozen / 'network-v1.pbjax'}")
    assert run.status == 0 and "trained or not" in run.text


def test_keep_last_predicts_a_row_that_looks_like_totals(pbjax, frozen):
    Path("new.csv").write_text("x,kind\n1,a\n2,b\n3,a\n,total\n")
    line = f"predict {frozen / 'model-v1.pbjax'} new.csv"
    assert pbjax(line).status == 2
    assert len(pbjax(f"{line} --keep-last").out.split()) == 5


def test_votes_and_kernel_machines_predict_from_a_table(pbjax, frozen):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 2)).round(2), columns=["x", "z"])
    for name, table, given in [
        ("vote-v1.pbjax", rows[["z", "x"]].assign(note="a"), rows),
        ("kernel-classifier-v1.pbjax", rows, rows.to_numpy()),
        ("boosted-vote-v1.pbjax", rows.assign(kind="a"), rows[["x"]].assign(kind="a")),
    ]:
        table.to_csv("new.csv", index=False)
        printed = pbjax(f"predict {frozen / name} new.csv").out.split()
        assert printed[1:] == list(load(frozen / name).predict(given))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predict kernel-classifier-v1.pbjax", "column 'kind' must hold numbers"),
        ("predict kernel-regressor-v1.pbjax", "in Python, pass that to load as kernel="),
        ("predict vote-v1-fingerprints.pbjax", "does not hold its voters"),
        ("predict density-v1.pbjax", "does not predict from a table: in Python, use GridDensity"),
        ("verify bandit-v1.zip", "holds a pbjax bandit, which has no certificate"),
        ("verify training-v1.zip", "has no certificate"),
    ],
)
def test_a_file_that_does_not_suit_a_command_says_why(pbjax, frozen, line, message):
    Path("new.csv").write_text("x,kind\n1,a\n2,b\n")
    command, name = line.split()
    run = pbjax(f"{command} {frozen / name}" + " new.csv" * (command == "predict"))
    assert (run.status, run.out) == (2, "") and message in run.err


def test_verify_opens_every_model_without_its_code(pbjax, frozen):
    for path in [*frozen.glob("*.pbjax"), frozen / "sweep-v1.zip"]:
        is_bare = path.name == "regressor-v3.pbjax"  # it was fitted without a range
        assert pbjax(f"verify {path}").status == (2 if is_bare else 0), path.name


def test_verify_fails_if_any_certificate_in_a_file_does(pbjax, frozen):
    found = load(frozen / "selection-v1.pbjax")
    forged = dataclasses.replace(found.best_certificate, bound=0.03)
    dataclasses.replace(found, best_certificate=forged).save("forged")
    run = pbjax("verify forged")
    assert run.status == 1 and "verified" in run.out and "best_certificate:\nfailed" in run.out


def test_the_training_table_is_remembered_when_saved_again_but_not_when_fitted_again(pbjax, frame):
    pbjax("certify data.csv --save model")
    frame.to_csv("new.csv", index=False, header=False)  # its last column is the target
    (model := load("model")).save("model")
    assert pbjax("predict model new.csv").status == 0
    model.fit(frame.drop(columns="label"), frame.label).save("model")
    assert "has 4 columns to match by position, not 3" in pbjax("predict model new.csv").err
