"""Damaged files: a short run of `scripts/fuzz.py`, and each kind of defect that it has found."""

import dataclasses
import io
import json
import os
import shutil
import zipfile

import numpy as np
import pytest

import fuzz
from fuzzing import archives, damage
from fuzzing.certificates import of_theorem
from pbjax import Certificate, sweep
from pbjax.cli import main
from pbjax.estimators import PACBayesClassifier

# The commands that train are left to the script: they compile for every size of table.
TRAINING = ("select", "policy,", "cocluster", "certify,")
ROUNDS = {"certificate": 2000, "training": 8}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in fuzz.TARGETS if name.split()[0] not in TRAINING])
def test_fuzzing_finds_nothing(name):
    outcome = fuzz.fuzz(name, ROUNDS.get(name.split()[0], 40), seed=0)
    assert [message for message, _ in outcome.defects] == []
    assert outcome.refusals or name == "sweep checkpoint"  # which does a damaged chunk again


def test_the_fuzzer_notices_a_checksum_that_checks_nothing(monkeypatch):
    monkeypatch.setattr("pbjax.storage._archive._checksum", lambda *_: "")
    assert any("differs" in message for message, _ in fuzz.fuzz("bandit", 100, seed=0).defects)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chunk-0.zip"


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def rewrite(path, content, changes):
    """Arrays replace the members that they name, and a function edits the document."""
    found = damage.members(content)
    if callable(changes):
        (name,) = (name for name in found if name.endswith(".json"))
        changes(document := json.loads(found[name]))
        changes = {name: json.dumps(document).encode()}
    path.write_bytes(damage.zipped(found | changes))
    return path


def kernel(document):
    return document["trained"]["components"][0]["mean"]["expansion"]["kernel"]["named"]


@pytest.mark.parametrize(
    "changes",
    [
        lambda document: document["classes"]["values"].reverse(),
        lambda document: kernel(document).update(gamma=1.0),
        lambda document: document["trained"]["certificate"].update(predictor="gibbs"),
        {"0.npy": npy(np.array([5.0]))},
    ],
)
def test_a_model_that_its_certificate_is_not_about_is_refused(path, changes):
    rewrite(path, archives.sample("classifier", path), changes)
    with pytest.raises(ValueError, match=r"chunk-0\.zip .* has changed since it was written"):
        PACBayesClassifier.load(path)


def test_an_archive_may_be_packed_again(path):
    found = damage.members(archives.sample("classifier", path))
    intact = PACBayesClassifier.load(path).certificate_
    found["model.json"] = json.dumps(json.loads(found["model.json"])).encode()
    path.write_bytes(damage.zipped(dict(reversed(found.items())) | {"__MACOSX/._0.npy": b""}))
    assert PACBayesClassifier.load(path).certificate_ == intact


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("classifier", lambda d: d.update(version="1"), "'version' must be a whole number"),
        ("classifier", lambda d: d.update(version=9), "format version 9.*upgrade pbjax"),
        ("classifier", lambda d: d.update(is_text=[False]), "damaged"),
        ("classifier", lambda d: d.update(classes=["a"]), "damaged"),
        ("classifier", lambda d: d.update(columns=[1, 2]), "columns must be of type str"),
        ("classifier", lambda d: d["table"].update(columns=["x"]), "not those of its table"),
        ("classifier", lambda d: d["trained"].pop("holdout"), "missing or unknown: 'holdout'"),
        ("classifier", lambda d: d["settings"].update({"a\nb": 1}), r"a\\nb"),
        ("classifier", {"5.npy": npy(np.zeros((33, 4)))}, "damaged"),
        ("classifier", {"0.npy": npy(np.array([print]))}, "holds object, not numbers"),
        ("bandit", {"0.npy": npy(np.zeros(2)).replace(b"}", b" ")}, "damaged"),
        ("bandit", {"1.npy": npy(np.empty((2**40, 5, 0)))}, "has the shape"),
        ("bandit", {"bandit.json": b'{"format": "a", "format": "a"}'}, "appears twice"),
        ("network", {"6.npy": npy(np.ones((1, 3)))}, "does not give the scores"),
        ("sweep", lambda d: d.update(positions=None), "do not match its axes"),
        ("sweep", lambda d: d.update(outputs={"kind": "os.system", "parts": []}), "os.system"),
        ("sweep", lambda d: d.update(counts={"stalled": {}}), "damaged"),
        ("sweep", {"12.npy": npy(np.zeros((2, 2, 3)))}, "damaged"),
        ("training checkpoint", {"0.npy": npy(np.int32(-(2**31)))}, "step or its status"),
    ],
)
def test_a_file_without_a_checksum_must_still_fit_together(frozen, path, kind, changes, cause):
    load, _, name = archives.KINDS[kind]
    with pytest.raises(ValueError, match=cause) as refusal:
        load(rewrite(path, (frozen / (name or "training-v1.zip")).read_bytes(), changes))
    assert str(path) in str(refusal.value)


def trees(document):
    return document["voters"]["trees"]


def swap(entries, first, second):
    entries[first], entries[second] = entries[second], entries[first]


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("vote", {"0.npy": npy(np.full(5, np.nan))}, "weights must hold finite"),
        ("vote", {"0.npy": npy(np.full(4, 0.25))}, "weights and voters do not match"),
        ("vote", {"1.npy": npy(np.full(5, 999))}, "do not form trees"),
        ("vote", {"2.npy": lambda children: np.minimum(children, 0)}, "do not form trees"),
        ("vote", {"3.npy": lambda columns: columns + 1}, "unknown column or class"),
        ("vote", {"4.npy": lambda thresholds: thresholds[1:]}, "nodes do not match"),
        ("vote", lambda d: swap(trees(d), "columns", "thresholds"), "whole numbers"),
        ("vote", lambda d: trees(d)["classes"].update(type="U999999999"), "type"),
        ("vote", lambda d: trees(d).update(names=["x"]), "names do not match"),
        ("vote", lambda d: d.update(voters={"pickle": {}}), "voters must be one of"),
        ("vote", lambda d: d.update(format="pbjax oracle"), "unknown format 'pbjax oracle'"),
        ("vote", lambda d: d.update(version=2), "upgrade pbjax"),
        ("boosted vote", lambda d: d["classes"].update(values=["a", "a"]), "different labels"),
        ("mincq vote", {"0.npy": npy(np.zeros(3))}, "voters and weights do not match"),
        ("dirichlet vote", {"0.npy": lambda logs: logs[1:]}, "weights and voters do not match"),
        ("kernel ranker", {"1.npy": lambda numbers: numbers + 120}, "landmarks do not match"),
        ("kernel regressor", lambda d: d["target_range"].pop(), "damaged"),
        ("selection", lambda d: d.update(best=3), "best model and weights"),
        ("density", lambda d: d["marginals"].reverse(), "cells do not match"),
    ],
)
def test_the_parts_of_a_model_are_checked_beside_its_checksum(frozen, path, kind, changes, cause):
    load, _, name = archives.KINDS[kind]
    content = archives.without_checksum((frozen / name).read_bytes())
    if not callable(changes):
        arrays = np.load(io.BytesIO(content))
        changes = {k: npy(x(arrays[k])) if callable(x) else x for k, x in changes.items()}
    with pytest.raises(ValueError, match=cause) as refusal:
        load(rewrite(path, content, changes))
    assert str(path) in str(refusal.value)


def test_a_small_archive_cannot_claim_gigabytes(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.json", "{}")
        archive.getinfo("model.json").file_size = 2**31 - 1
    with pytest.raises(ValueError, match="unpacks to more than"):
        PACBayesClassifier.load(path)


def test_another_kind_of_file_is_named_with_what_opens_it(frozen):
    for name, opener in [("network-v1.pbjax", "CertifiedNetwork"), ("sweep-v1.zip", "Sweep")]:
        with pytest.raises(ValueError, match=rf"{name} holds a pbjax \w+: use {opener}\.load"):
            PACBayesClassifier.load(frozen / name)


def test_a_pipe_is_refused_and_not_waited_for(path, capsys):
    os.mkfifo(path)
    assert main(["predict", str(path), "rows.csv"]) == 2
    assert "is not a regular file" in capsys.readouterr().err


def test_a_chunk_under_another_name_is_done_again(tmp_path):
    def run():
        axes = {"posteriors": {"mu": np.arange(12.0)}, "delta": 0.05}
        return sweep(lambda mu, delta: 3 * mu, **axes, batch_size=6, checkpoint=tmp_path)

    run()
    shutil.copy(tmp_path / "chunk-0.zip", tmp_path / "chunk-6.zip")
    with pytest.warns(RuntimeWarning, match=r"written as chunk-0\.zip.*done again"):
        np.testing.assert_array_equal(run().values, 3 * np.arange(12))


def test_a_range_that_overflows_fails_verification_and_does_not_hang():
    fields = {"loss_range": (-9e307, 9e307), "empirical_risk": 9e307}
    verdict = dataclasses.replace(of_theorem("seeger"), **fields).verify()
    assert verdict.status == "failed" and "out of range" in verdict.reason


def test_a_negative_statistic_buys_no_smaller_bound():
    honest = of_theorem("unexpected_bernstein")
    forged = of_theorem(honest.theorem, statistics={"second_moment": -0.03})
    assert honest.verify() and "second_moment is negative" in forged.verify().reason


def test_text_stays_text_in_a_notebook_and_in_a_verdict(frozen):
    certificate = Certificate.from_json((frozen / "certificate-v1.json").read_bytes())
    changed = dataclasses.replace(certificate, predictor=damage.MARKUP, factor=1.0)
    assert r"&lt;script&gt;\x1b[2J\u202e\ud800\n" in changed._repr_html_()
    assert r"<script>\x1b[2J" in str(changed.verify())


def test_verify_reads_a_whole_file_or_nothing(frozen, path, capsys):
    path.write_bytes((frozen / "certificate-v1.json").read_bytes() + b" " * 2**20 + b"more")
    assert main(["verify", str(path)]) == 2 and "exceeds" in capsys.readouterr().err
