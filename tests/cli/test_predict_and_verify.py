import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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
    assert (
        "has 2 columns to match by position, and needs 3 or 4" in pbjax("predict model new.csv").err
    )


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
