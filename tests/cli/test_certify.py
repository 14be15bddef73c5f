import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from pbjax import Certificate
from pbjax.estimators import PACBayesClassifier


def test_the_report_says_what_is_guaranteed(pbjax):
    run = pbjax("certify --example iris --delta 0.01")
    assert (run.status, run.err) == (0, "")
    for phrase in (
        "150 rows, 4 features",
        "With probability at least 99%, the true error rate of the deterministic predictor is at",
        "The rows are independent draws",
        "keeping the prior (weight 0.95)",
    ):
        assert phrase in run.text
    assert "a constant" not in run.text


def test_json_is_the_estimators_certificate_and_nothing_else(pbjax, frame):
    run = pbjax("certify data.csv --json --seed 4")
    model = PACBayesClassifier(random_state=4).fit(frame.drop(columns="label"), frame.label)
    assert Certificate.from_json(run.out) == model.certificate_
    assert {field.name for field in dataclasses.fields(Certificate)} <= set(json.loads(run.out))
    assert "Read data.csv" in run.err


def test_an_untidy_file_gives_the_same_certificate(pbjax, frame):
    untidy = frame.assign(note="=x")[["label", "note", *frame.columns[:3]]]
    text = untidy.to_csv(index=False, sep=";", decimal=",", na_rep="?", lineterminator="\r\n")
    Path("untidy.csv").write_bytes(("Survey\r\n\r\n" + text).encode("cp1252"))
    clean = pbjax("certify data.csv --json").out
    assert pbjax("certify untidy.csv --json --target 1 --drop note").out == clean


def test_copies_are_grouped_vouched_for_or_discounted(pbjax, frame):
    frame.assign(subject=range(200)).loc[np.repeat(range(200), 2)].to_csv("twice.csv", index=False)
    run = pbjax("certify twice.csv --group subject --json")
    assert json.loads(run.out)["n"] == 100
    either, vouched = (
        json.loads(pbjax(f"certify twice.csv --drop subject --json {flag}").out)
        for flag in ("", "--independent")
    )
    assert vouched["n"] == 200 and either["n"] < 100


def test_row_numbers_and_unlabelled_rows_are_pointed_out(pbjax, frame):
    frame.loc[:9, "label"] = None
    frame.to_csv("indexed.csv", index_label="row")
    run = pbjax("certify indexed.csv --save model")
    assert "the 10 rows without one" in run.text and "Note: Column 'row'" in run.text
    assert pbjax("predict model data.csv").out == pbjax("predict model indexed.csv").out != ""


def test_a_useless_bound_comes_with_advice(pbjax, frame):
    frame.head(12).to_csv("few.csv", index=False)
    assert "More rows would help" in pbjax("certify few.csv").text
    frame.assign(label=np.arange(200) % 5 == 0).to_csv("noise.csv", index=False)
    text = pbjax("certify noise.csv").text
    assert (
        text.count("of these rows") == 1
        and "errs on 20.00%" in text
        and "more informative columns" in text
    )


def test_the_sequential_prior_implies_the_gibbs_predictor(pbjax, frame):
    assert json.loads(pbjax("certify data.csv --prior sequential --json").out)["n"] > 150


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", "", "empty"),
        ("a,y\n1,u\n2,u\n", "", "has one class, 'u'"),
        ("a,y\n1,u\ninf,v\n", "", "infinite"),
        ("y\nu\nv\nu\n", "", "column"),
        ("a,g,y\n1,,u\n2,b,v\n", "--group g", "'g' is missing in data row 1"),
        (None, "--target lable", "did you mean 'label'"),
        (None, "--target 0", "no column '0'"),
        (None, "--target 1", "like a measurement"),
        (None, "--target label --drop label", "also given to --drop"),
        (None, "--drop nothing", "no column 'nothing'"),
        (None, "--delta 1", "strictly between 0 and 1"),
        (None, "--delta nan", "strictly between 0 and 1"),
        (None, "--seed -1", "--seed"),
        (None, "--save data.csv", "would overwrite the data"),
        (None, "--save nowhere/model", "folder does not exist"),
    ],
)
def test_bad_input_gets_one_line(pbjax, frame, content, options, message):
    if content is not None:
        Path("data.csv").write_text(content)
    run = pbjax(f"certify data.csv {options}")
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert message in run.err


@pytest.mark.slow
def test_spambase(pbjax, real_data):
    run = pbjax(f"certify {real_data / 'spambase.csv.gz'} --target label --json")
    certificate = Certificate.from_json(run.out)
    assert 1900 < certificate.n < 2301 and 0.04 < certificate.bound < 0.08 and certificate.verify()


def test_a_sorted_time_is_pointed_out_and_chance_repeats_are_not(pbjax, frame):
    frame.assign(time=-np.arange(200) / 4).to_csv("timed.csv", index=False)
    assert "'time' is sorted" in pbjax("certify timed.csv --target label").text
    assert pbjax("certify data.csv --drop 1 --drop 3").err == ""


def test_a_device_is_chosen_by_name(pbjax, monkeypatch):
    seen = []
    monkeypatch.setattr("pbjax.cli._certify.run", lambda _: seen.append(jax.default_device.value))
    pbjax("certify --example iris --device cpu:0")
    assert seen == jax.devices("cpu")[:1]
    for device, message in [("cpu:99", "no cpu:99"), ("tpu", "no device"), ("x", "must be cpu")]:
        result = pbjax(f"certify --example iris --device {device}")
        assert result.status == 2 and message in result.text
