"""A column is read for the part that it plays, and a model remembers how its file was written."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import stats

from pbjax import Certificate, load
from pbjax.cli._arguments import parser
from pbjax.cli._certify import run

RNG = np.random.default_rng(0)
X, NOISE = RNG.integers(10, 90, 240), RNG.normal(size=240).round(2)
HIGH = np.where(X > 50, "hi", "lo")
DATES = pd.Series(pd.Timestamp("2021-01-01") + pd.to_timedelta(9 * X, "D"))
REGRESSION = "--task regression --target rate"
TRAIN = "certify train.csv --kernel linear --save m"


def save(name, sep=",", **columns):
    pd.DataFrame(columns).to_csv(name, sep=sep, index=False)


def written(form):
    return [form.format(x) for x in X]


def accuracy(result):
    assert result.status == 0, result.text
    return np.mean(result.out.split()[1:] == HIGH)


@pytest.mark.parametrize("file", ["train.csv", "train.jsonl"])
def test_labels_that_are_equal_as_numbers_stay_apart(pbjax, file):
    labels = np.where(X > 50, "4.20", np.where(NOISE > 0, "3.1", "3.10"))
    save("train.csv", x=X + RNG.random(240), code=labels)
    lines = (f'{{"x": {x + z}, "code": {y}}}\n' for x, z, y in zip(X, NOISE, labels, strict=True))
    Path("train.jsonl").write_text("".join(lines))
    result = pbjax(f"certify {file} --kernel linear --save m --json")
    assert json.loads(result.out)["bound"] > 0.2 and "'3.1' and '3.10' are two" in result.text
    assert "4.20" in pbjax(f"predict m {file}").out.split()


def test_whole_labels_stay_integers_and_a_rare_word_among_them_is_a_class(pbjax):
    save("train.csv", x=X, z=NOISE, y=np.where(X == 11, "-", (X > 50).astype(int)), **{"": None})
    assert "have a label" in pbjax(TRAIN).text and load("m").classes_.tolist() == [0, 1]
    save("train.csv", x=X, z=NOISE, y=np.where(X == 11, "X", (X > 50).astype(int)))
    assert pbjax(TRAIN).status == 0 and load("m").classes_.tolist() == ["0", "1", "X"]
    save("train.csv", x=X, z=NOISE, y=np.where(X == 11, "#REF!", HIGH))
    assert "is '#REF!'" in pbjax(TRAIN).text


def test_percentages_are_the_same_in_text_and_in_a_workbook(pbjax):
    sheet = (book := openpyxl.Workbook()).active
    for row in [("rate", "z", "y"), *zip(X / 100, NOISE, HIGH, strict=True)]:
        sheet.append(row)
        sheet.cell(sheet.max_row, 1).number_format = "0%"
    book.save("train.xlsx")
    save("train.csv", rate=written("{}%"), z=NOISE, y=HIGH)
    save("bare.csv", rate=X, z=NOISE)
    for trained, other in ("train.xlsx", "train.csv"), ("train.csv", "train.xlsx"):
        pbjax(TRAIN.replace("train.csv", trained))
        assert (
            accuracy(pbjax(f"predict m {other}")) == accuracy(pbjax(f"predict m {trained}")) > 0.9
        )
    assert "write them with %" in pbjax("predict m bare.csv").text
    assert "give --range in fractions" in pbjax(f"{TRAIN} {REGRESSION} --range 0 100").err
    assert "give --band so too" in pbjax(f"{TRAIN} {REGRESSION} --prior origin --band 5").err


def test_a_model_that_took_40_percent_as_40_still_does(pbjax):
    save("train.csv", rate=X, z=NOISE, y=HIGH)
    save("new.csv", rate=written("{}%"), z=NOISE)
    pbjax(TRAIN)
    (model := load("m"))._table_layout["units"] = {"rate": "%"}
    model.save("m")
    assert accuracy(pbjax("predict m new.csv")) > 0.9
    model._table_layout = None
    model.save("m")
    assert "as 40 or as 0.4" in pbjax("predict m new.csv").err


@pytest.mark.parametrize("target", ["", "--target region"])
def test_na_is_a_class_and_only_empty_labels_are_left_out(pbjax, target):
    save("train.csv", x=X, z=NOISE, region=np.where(X == 11, "", np.where(X > 50, "NA", "EU")))
    found = Certificate.from_json(pbjax(f"{TRAIN} {target} --json").out)
    assert f"the {np.sum(X == 11)} rows without one" in found.assumptions[-1]
    assert load("m").certificate_ == found and found.verify()
    assert (
        np.mean((np.array(pbjax("predict m train.csv").out.split()[1:]) == "NA") == (X > 50)) > 0.9
    )


@pytest.mark.slow
def test_a_process_says_that_rows_were_left_out(pbjax):
    save("train.csv", x=X, z=NOISE, rate=np.where(X == 11, np.nan, X / 100))
    assert "without one" in pbjax(f"{TRAIN} {REGRESSION} --prior origin --band 0.1").text
    assert "without one" in load("m").certificate_.assumptions[-1]


def test_lines_whose_keys_differ_need_their_columns_named(pbjax):
    rows = [{"x": int(x), "z": z, "y": y} for x, z, y in zip(X, NOISE, HIGH, strict=True)]
    rows[9] = {"by": "ann"} | rows[9]
    Path("rows").write_text("\n".join(map(json.dumps, rows)))
    assert "name the column to predict with --target" in pbjax("certify rows").err
    assert "name them with --row" in pbjax("cocluster rows").err
    assert "2 classes: 'hi', 'lo'" in pbjax("certify rows --kernel linear --target y").text


def test_a_repeated_identifier_is_no_draw_in_any_command(pbjax):
    users = np.arange(240) // 20
    save("train.csv", user_id=users, x=X, z=NOISE, y=HIGH)
    assert "pass it to --group" in pbjax(f"{TRAIN} --drop user_id").err
    assert "so by chance" in pbjax(f"{TRAIN} --drop user_id --independent").text
    save("log.csv", user_id=users, state="NA", action=X % 2, propensity=0.5, reward=X > 50)
    assert "'user_id' looks like an identifier" in pbjax("policy log.csv --actions 2").err
    assert "240 rounds, 1 state" in pbjax("policy log.csv --actions 2 --independent").text


def test_another_unit_is_refused_and_none_is_taken_as_the_same(pbjax):
    save("train.csv", mass=written("{} kg"), z=NOISE, y=HIGH)
    save("pounds.csv", mass=written("{} lb"), z=NOISE)
    save("bare.csv", mass=X, z=NOISE)
    save("grams.csv", mass=1000 * X, z=NOISE)
    pbjax(TRAIN)
    assert "is in 'lb', but was in 'kg'" in pbjax("predict m pounds.csv").text
    bare = pbjax("predict m bare.csv")
    assert accuracy(bare) > 0.9 and "Warning" not in bare.text
    assert "'mass' is far from its values in training" in pbjax("predict m grams.csv").text
    with pytest.warns(UserWarning, match="'mass' is empty"):
        load("m").predict(pd.DataFrame({"mass": np.nan, "z": NOISE}))


def test_the_decimal_mark_of_training_settles_a_doubt(pbjax):
    save(
        "train.csv",
        "\t",
        income=written("{}.336"),
        kids=[f"{z}".replace(".", ",") for z in NOISE],
        y=HIGH,
    )
    save("new.csv", "\t", income=written("{}.336"), kids=0)
    pbjax(TRAIN)
    assert accuracy(pbjax("predict m new.csv")) > 0.9


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%d/%m/%Y %H:%M"])
def test_dates_are_numbers(pbjax, form):
    save("train.csv", day=DATES.dt.strftime(form), z=NOISE, y=HIGH)
    save("iso.csv", day=DATES, z=NOISE)
    save("bad.csv", day=["2021-01-01", "soon"], z=1)
    assert "The dates in 'day' count as days" in pbjax(TRAIN).text
    assert accuracy(pbjax("predict m train.csv")) == accuracy(pbjax("predict m iso.csv")) > 0.9
    assert np.mean(load("m").predict(pd.DataFrame({"day": DATES, "z": NOISE})) == HIGH) > 0.9
    assert "'soon' in data row 2" in pbjax("predict m bad.csv").text


@pytest.mark.parametrize("form", ["%Y/%m/%d", "%d %b %Y", "%B %d, %Y", "%d.%m.%Y", "%m/%d/%Y"])
def test_dates_that_can_be_read_in_one_way_need_not_be_written_as_in_training(pbjax, form):
    save("train.csv", day=DATES, z=NOISE, y=HIGH)
    save("new.csv", day=DATES.dt.strftime(form), z=NOISE)
    pbjax(TRAIN)
    assert accuracy(pbjax("predict m new.csv")) == accuracy(pbjax("predict m train.csv")) > 0.9
    for day in "01/06/2024", "2024/13/06":
        save("new.csv", day=[day], z=1)
        assert f"'{day}' in data row 1" in pbjax("predict m new.csv").text


def test_embeddings_in_parquet_are_features_unless_they_are_dropped(pbjax):
    frame = pd.DataFrame({"z": NOISE, "embedding": list(np.c_[X + NOISE, -X]), "y": HIGH})
    frame.to_parquet("train.csv", engine="pyarrow")
    assert "1 feature." in pbjax(f"{TRAIN} --drop embedding").text
    assert pbjax("predict m train.csv").status == 0
    assert "3 features" in pbjax(TRAIN).text and accuracy(pbjax("predict m train.csv")) > 0.9


def test_a_position_does_not_count_a_row_index_that_was_left_out(pbjax):
    pd.DataFrame({"x": X, "z": NOISE, "y": np.where(X > 50, "3.10", "3.1")}).to_csv("train.csv")
    assert "2 features. The target 'y' has 2 classes" in pbjax(f"{TRAIN} --target 3").text


def test_useless_columns_are_named_and_not_demanded(pbjax):
    save("train.csv", x=X, z=NOISE, note=None, story=[f"tale {k} ends" for k in range(240)], y=HIGH)
    save("without.csv", x=X, z=NOISE)
    save("filled.csv", x=X, z=NOISE, note="call back")
    text = pbjax(TRAIN).text
    assert "'note' is empty" in text and "'story' is text that seldom recurs" in text
    assert accuracy(pbjax("predict m without.csv")) == accuracy(pbjax("predict m filled.csv")) > 0.9
    with pytest.warns(UserWarning, match="'z' is text that seldom recurs"):
        load("m").fit(pd.DataFrame({"x": X, "z": RNG.random(240).astype(str)}), HIGH)


def test_text_makes_categories_and_a_copy_of_the_target_is_named(pbjax):
    save("train.csv", chrom=np.where(X == 11, "X", X // 2), y=HIGH, **{"": X > 50})
    assert "--text" in pbjax(f"{TRAIN} --target y").text
    result = pbjax(f"{TRAIN} --target y --text chrom")
    assert result.status == 0 and "Column '3' repeats the target" in result.text


def test_standard_input_is_read_once(pbjax, monkeypatch):
    save("train.csv", x=X, kind=np.where(NOISE > 0, "01", "b"), y=HIGH)
    pbjax(TRAIN)
    rows = Path("train.csv").read_bytes().partition(b"\n")[2]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(rows)))
    assert accuracy(pbjax("predict m -")) > 0.9


def test_a_model_is_saved_although_nobody_reads_and_a_bad_folder_fails_first(pbjax, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    def broken(*_, **__):
        raise BrokenPipeError

    save("train.csv", x=X, z=NOISE, y=HIGH)
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.TemporaryFile", refuse)
        assert pbjax(TRAIN).text == "pbjax: nothing can be saved to m: Permission denied"
    with monkeypatch.context() as patch, pytest.raises(BrokenPipeError):
        patch.setattr("builtins.print", broken)
        run(parser().parse_args(TRAIN.split()))
    assert load("m").certificate_.verify()


def test_an_evaluation_of_language_models(pbjax):
    right = RNG.random((240, 2)) < [0.6, 0.9]
    rows = (
        {"prompt": f"Q{k}, why?", "correct": {"small": a, "large": b}}
        for k, (a, b) in enumerate(right.tolist())
    )
    Path("eval.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = pbjax("select eval.jsonl --scores --single --json")
    assert "best model, 'correct.large'" in result.text and "as text: 'prompt'" in result.text
    found, hits = Certificate.from_json(result.out), right[:, 1].sum()
    assert found.verify() and found.side == "lower"
    assert found.bound == pytest.approx(stats.beta.ppf(0.025, hits, 241 - hits), rel=1e-8)
    assert "best model, 'correct.small'" in pbjax("select eval.jsonl --losses --single").text
    save("eval.csv", a=1 * right[:, 0], b=np.where(X < 14, "timeout", 1 * right[:, 1]))
    assert "'b' mixes values with words" in pbjax("select eval.csv --scores").text


def test_costs_and_propensities_in_percent(pbjax):
    actions = RNG.integers(2, size=240)
    save("rewards.csv", action=actions, propensity=0.5, reward=actions)
    save("costs.csv", action=actions, propensity="50%", reward=1 - actions)
    value = json.loads(pbjax("policy rewards.csv --actions 2 --json").out)["bound"]
    result = pbjax("policy costs.csv --actions 2 --costs --json")
    assert json.loads(result.out)["bound"] == pytest.approx(value - 1) and value > 0.6
    assert f"mean cost is at most {1 - value:.3f}"[:-1] in result.text
