"""What `pbjax select` takes for a model, and for a draw."""

from pathlib import Path

import harness
import numpy as np
import openpyxl
import pandas as pd
import pytest
from scipy import optimize, special

from pbjax import Certificate

RIGHT = pd.DataFrame(1 * (np.random.default_rng(0).random((120, 2)) < 0.7), columns=["a", "b"])
SELECT = "select table --scores --single --json"


def occam(mean, n, candidates):
    """The lower bound on one of several mean scores, at δ = 0.05."""

    def excess(p):
        kl = special.rel_entr(mean, p) + special.rel_entr(1 - mean, 1 - p)
        return kl - np.log(candidates / 0.05) / n

    return pytest.approx(optimize.brentq(excess, 1e-9, mean), rel=1e-6)


def certificate(result):
    assert result.status == 0, result.text
    return Certificate.from_json(result.out)


def mean(lines, metric):
    return np.mean([line[metric] for line in lines])


def test_a_question_counts_once_and_its_filters_are_charged(pbjax):
    harness.write("table", lines := harness.generative(120))
    found = certificate(pbjax("select table --scores --json"))
    assert found.n == 120 and found.bound == occam(mean(lines[120:], "exact_match"), 120, 2)
    assert "'exact_match,flexible-extract'" in found.assumptions[-1] and found.verify()
    harness.write("table", lines + lines)
    assert certificate(pbjax(SELECT)) == found
    older = [{k: v for k, v in line.items() if k not in ("filter", "metrics")} for line in lines]
    harness.write("table", older)
    assert certificate(pbjax(SELECT)).bound == occam(mean(lines, "exact_match"), 120, 1)
    harness.write("table", lines[:-5])
    assert "row 116, which has no line for the filter 'flexible-extract'" in pbjax(SELECT).err


def test_the_metrics_of_joined_tasks_are_charged_and_nothing_else_is_a_score(pbjax):
    lines = harness.multiple_choice(60) + harness.multiple_choice(60, "law")
    for line in lines:
        line |= {"f1": [0, 1], "perplexity": -2.5, "finished": True}
        line["metrics"] += ["f1", "perplexity"]
    harness.write("table", lines)
    result = pbjax(SELECT)
    best = max(mean(lines, "acc"), mean(lines, "acc_norm"))
    assert certificate(result).bound == occam(best, 120, 2)
    assert "each question: 'f1'" in result.text and "--range: 'perplexity'" in result.text
    assert certificate(pbjax(f"{SELECT} --drop acc")).bound == occam(
        mean(lines, "acc_norm"), 120, 1
    )
    lines[3]["acc"] = float("nan")
    harness.write("table", lines)
    assert "'acc' is missing in data row 4" in pbjax(SELECT).err


@pytest.mark.parametrize(
    ("name", "values", "options"),
    [
        ("doc_id", np.arange(120) // 2, ""),
        ("taskId", np.arange(120) % 10, "--drop taskId"),
        ("q", np.arange(120) // 3, "--drop q"),
        ("text", [f"Is {min(k, 110)} odd?" for k in range(120)], ""),
    ],
)
def test_a_repeated_identifier_needs_a_decision(pbjax, name, values, options):
    RIGHT.assign(**{name: values}).to_csv("table", index=False)
    refused = pbjax(f"{SELECT} {options}")
    assert refused.status == 2 and f"'{name}' looks like an identifier" in refused.err
    assert certificate(pbjax(f"{SELECT} --group {name}")).n == len(set(values))
    assert certificate(pbjax(f"{SELECT} {options} --independent")).n == 120


@pytest.mark.parametrize(("kind", "options"), [("csv", {}), ("parquet", {"engine": "pyarrow"})])
def test_the_index_of_joined_runs_is_a_repeated_identifier(pbjax, kind, options):
    getattr(pd.concat([RIGHT, RIGHT]), f"to_{kind}")("table", **options)
    assert "row index repeats" in pbjax(SELECT).err


def test_identifiers_categories_and_answers_need_no_flag(pbjax):
    answers = [f"option {int(k**0.8)}" for k in range(120)]
    RIGHT.assign(id=range(120), topic=["law", "art"] * 60, gold=answers).to_csv("table")
    assert certificate(pbjax(SELECT)).bound == occam(RIGHT.mean().max(), 120, 2)


def test_a_setting_or_a_count_is_no_model_unless_it_is_kept(pbjax):
    RIGHT.assign(do_sample=True).to_csv("table")
    assert "'do_sample' never changes" in pbjax(SELECT).err
    assert certificate(pbjax(f"{SELECT} --keep do_sample")).empirical_risk > 1 - 1e-9
    RIGHT.assign(n=range(120)).to_csv("table")
    assert "'n' counts the rows" in pbjax(f"{SELECT} --range 0 200").err


@pytest.mark.parametrize(
    ("content", "row"),
    [
        ("a,b\n0,1\n,\n1,0\n", 2),
        ("a,b\n0,1\n1,0\n,\n", 3),
        (",\n0,1\n1,0\n", 1),
        ("a\n0\n\n1\n", 2),
        ('{}\n{"a": 0}\n{"a": 1}\n', 1),
    ],
)
def test_a_row_on_which_every_model_failed_is_refused(pbjax, content, row):
    Path("table").write_text(content)
    assert f"is missing in data row {row}" in pbjax("select table --losses").err


def test_percentages_have_one_scale_and_a_workbook_keeps_its_empty_rows(pbjax):
    percents = np.random.default_rng(0).uniform(0.1, 0.9, 120).round(2)
    Path("text").write_text("a,b\n" + "".join(f"{x}%,{x}%\n" for x in percents))
    sheet = (book := openpyxl.Workbook()).active
    for row in [("a", "b"), *zip(percents / 100, percents / 100, strict=True)]:
        sheet.append(row)
        sheet.cell(sheet.max_row, 1).number_format = "0.00%"
    book.save("book")
    for file in ("text", "book"):
        line = SELECT.replace("table", file)
        assert certificate(pbjax(line)).bound == occam(percents.mean() / 100, 120, 2)
        assert "give --range in fractions" in pbjax(f"{line} --range 0 100").err
    sheet.insert_rows(5)
    book.save("book")
    assert "is missing in data row 4" in pbjax("select book --losses").err


def test_a_row_number_hides_no_repeated_question(pbjax):
    texts = [f"What is {k}?" for k in np.random.default_rng(0).integers(60, size=120)]
    RIGHT.assign(id=range(120), question_text=texts).to_csv("table", index=False)
    assert "'question_text' looks like an identifier" in pbjax(SELECT).err


def test_other_losses_and_categories_are_no_identifiers(pbjax):
    other = np.random.default_rng(0).random(120).round(2)
    RIGHT.assign(c=other).to_csv("table", index=False)
    assert certificate(pbjax(f"{SELECT} --drop c")).n == 120
    texts = {"question": [f"q{k}" for k in range(120)], "topic": [f"t{k % 30}" for k in range(120)]}
    RIGHT.assign(**texts, category_id=np.arange(120) % 4).to_csv("table", index=False)
    assert certificate(pbjax(SELECT)).n == 120
