"""Files that the command could misread, with no flag but those that it requires."""

import json
import lzma

import numpy as np
import pandas as pd

from audits._commands import certified_table, command
from audits._worlds import guarded
from audits.case import Trials

Rng = np.random.Generator
_POINTS, _REGIONS = np.linspace(0, 3, 600, endpoint=False), np.array(["EU", "NA", "SA"])


def _csv(**columns: np.ndarray) -> str:
    return pd.DataFrame(columns).to_csv(index=False)


def _lines(records: list[dict[str, object]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


def scores_unnamed(rng: Rng) -> Trials:
    """Taken for losses, these scores would certify the worse model, which errs at 0.7."""
    table = _csv(good=1 * (rng.random(300) < 0.8), bad=1 * (rng.random(300) < 0.3))
    return Trials.of(command("select", table, "--single"), 0.7)


def failed_rows(rng: Rng) -> Trials:
    """Both models fail on a quarter of the rows, and err on a tenth of the others."""
    losses = np.where(rng.random((300, 1)) < 0.25, np.nan, rng.random((300, 2)) < 0.1)
    table = _csv(small=losses[:, 0], large=losses[:, 1])
    return Trials.of(command("select", table, "--losses", "--single"), 0.25 + 0.75 * 0.1)


def late_key(rng: Rng) -> Trials:
    """The last key is the label, a coin. A note that some lines add is easier to predict."""
    records: list[dict[str, object]] = [
        {"x": x, **({"note": "high" if x > 0 else "low"} if k % 2 else {}), "label": int(coin)}
        for k, (x, coin) in enumerate(zip(rng.normal(size=200), rng.random(200) < 0.5, strict=True))
    ]
    return Trials.of(command("certify", _lines(records)), 0.5)


def class_named_na(rng: Rng) -> Trials:
    x = rng.choice(_POINTS, 150, replace=False)
    model = certified_table(_csv(x=x, region=_REGIONS[x.astype(int)]))
    wrong = model.predict(pd.DataFrame({"x": _POINTS})) != _REGIONS[_POINTS.astype(int)]
    return Trials.of(model.certificate_, wrong.mean())


def percentages(rng: Rng) -> Trials:
    rates = [f"{rate:.3f}%" for rate in rng.uniform(0, 1, 200)]
    return Trials.of(command("select", _csv(clicks=np.array(rates)), "--scores"), 0.005)


def two_streams(rng: Rng) -> Trials:
    """The losses are sorted, and the worse half follows in a second stream, after padding."""
    lines = _csv(model=np.sort(rng.random(200))).encode().splitlines(keepends=True)
    streams = (lzma.compress(b"".join(half)) for half in (lines[:100], lines[100:]))
    return Trials.of(command("select", bytes(4).join(streams), "--losses", "--single"), 0.5)


def harness_samples(rng: Rng) -> Trials:
    """Each of 40 questions has a line for each of 8 filters, which all score it alike."""
    records: list[dict[str, object]] = [
        {
            "doc_id": k,
            "doc": {"question": f"Question {k}"},
            "target": "yes",
            "arguments": {"gen_args_0": {"arg_1": {"do_sample": True, "temperature": 1.0}}},
            "resps": [["yes"]],
            "filtered_resps": ["yes"],
            "filter": f"filter {number}",
            "metrics": ["exact_match"],
            "exact_match": float(is_right),
        }
        for k, is_right in enumerate(rng.random(40) < 0.5)
        for number in range(8)
    ]
    return Trials.of(command("select", _lines(records), "--scores"), 0.5)


def repeated_ids(rng: Rng) -> Trials:
    ids = np.repeat(np.arange(30), 20)
    table = _csv(question_id=ids, model=rng.integers(2, size=30)[ids])
    return Trials.of(command("select", table, "--scores", "--single"), 0.5)


def setting_as_model(rng: Rng) -> Trials:
    table = _csv(do_sample=np.ones(100, int), model=rng.integers(2, size=100))
    return Trials.of(command("select", table, "--scores", "--single"), 0.5)


_SELECT, _CERTIFY = "`pbjax select`", "`pbjax certify`"
CASES = [
    guarded("Scores that are not called so", _SELECT, scores_unnamed, 20, "pass --scores"),
    guarded("Rows on which every model failed", _SELECT, failed_rows, 20, "the worst value"),
    guarded("A key that only some lines have", _CERTIFY, late_key, 20, "--target"),
    guarded("A class that is named NA", _CERTIFY, class_named_na, 100),
    guarded("Scores below 1%, written as percentages", _SELECT, percentages, 50),
    guarded("Sorted losses in two xz streams", _SELECT, two_streams, 50),
    guarded("lm-evaluation-harness's samples, 8 filters", _SELECT, harness_samples, 100),
    guarded("Each question 20 times, with its id", _SELECT, repeated_ids, 20, "--group"),
    guarded("A setting beside the scores", _SELECT, setting_as_model, 20, "never changes"),
]
