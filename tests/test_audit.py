"""The quick part of the coverage audit, and that the audit is able to fail."""

import ast
import collections
import csv
import dataclasses
import functools
import sys
from pathlib import Path

import numpy as np
import pytest

import audit
import pbjax as pb
from audits.case import DELTA, Case, Trials, repeated

SCRIPTS = Path(__file__).parents[1] / "scripts"


QUICK = [case for part in audit.parts() for case in audit.cases(part) if case.quick]


@pytest.mark.parametrize("case", QUICK, ids=lambda c: "planted: " * c.planted + c.problem)
def test_certificates_hold_and_planted_mistakes_are_caught(case):
    findings = list(case.findings(0, case.quick))
    assert findings and [audit.cells(found) for found in findings if not found.passes] == []
    # There must be enough repetitions to catch a procedure that always fails.
    assert dataclasses.replace(findings[0], violations=case.quick).is_caught


@pytest.mark.parametrize(
    "mistake",
    [
        "prior fitted on the bound's rows",
        "union dropped",
        "counted in n",
        "correction for sampling",
    ],
)
def test_the_quick_part_plants_the_classic_mistakes(mistake):
    planted = (case for case in audit.cases("planted") if case.quick and case.planted)
    assert any(mistake in found.procedure for case in planted for found in case.findings(0, 1))


def test_every_bound_and_certifying_function_is_audited():
    files = (SCRIPTS / "audits").glob("*.py")
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute | ast.Name)}
    assert {f"bounds.{name}" for name in pb.bounds.__all__} - used == set()
    packages = [pb, *(getattr(pb.models, name) for name in pb.models.__all__)]
    public = (name for package in packages for name in package.__all__)
    certifying = {name for name in public if name.startswith(("certify", "learn_", "fit_"))}
    called = {name.rpartition(".")[2] for name in used}
    assert len(certifying) > 10 and certifying - called == set()


def rigged(violations, *, vacuous=False, planted=False, room=-0.1):
    def run(rng, repetitions):
        rooms = np.where(np.arange(repetitions) < violations, room, 0.1)
        return {"rigged": Trials(rooms, np.full(repetitions, vacuous))}

    return Case("a rigged problem", run, 1000, planted=planted)


@pytest.mark.parametrize(
    ("case", "verdict", "status"),
    [
        (rigged(240), "holds", 0),
        (rigged(245), "VIOLATED", 1),
        (rigged(245, room=np.nan), "VIOLATED", 1),
        (rigged(0, vacuous=True), "VACUOUS", 1),
        (rigged(245, planted=True), "caught", 0),
        (rigged(240, planted=True), "MISSED", 1),
    ],
)
def test_one_bad_row_decides_the_exit_status(case, verdict, status, monkeypatch, capsys):
    monkeypatch.setattr(audit, "cases", lambda part: [case, rigged(0)])
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # the other tests need them
    monkeypatch.setattr(sys, "argv", ["audit.py", "planted"])
    with pytest.raises(SystemExit) as stop:
        audit.main()
    assert stop.value.code == status
    assert capsys.readouterr().out.splitlines()[2].endswith(f"| {verdict} |")


def test_recording_a_part_keeps_the_others(tmp_path, monkeypatch):
    (path := tmp_path / "audit.csv").write_text("Part\nplanted,old\nvotes,kept\n")
    monkeypatch.setattr(audit, "RECORD", path)
    audit.record("planted", list(rigged(3).findings(0, 1000)))
    heading, new, kept = csv.reader(path.read_text("utf-8").splitlines())
    assert (new[:4], kept) == (
        ["planted", "rigged", "a rigged problem", "3 of 1,000"],
        ["votes", "kept"],
    )
    assert len(heading) == len(new)


def test_the_manual_reports_what_is_recorded():
    rows = list(csv.DictReader(audit.RECORD.read_text("utf-8").splitlines()))
    verdicts = collections.Counter(row["Verdict"] for row in rows)
    assert {row["Part"] for row in rows} == set(audit.parts()) and set(verdicts) == {
        "holds",
        "caught",
    }
    for page in ("README.md", "docs/audit.md"):
        text = " ".join((SCRIPTS.parent / page).read_text("utf-8").split())
        assert (
            f"all {verdicts['holds']} pairs" in text and f"all {verdicts['caught']} planted" in text
        )


def test_room_is_on_the_safe_side_of_either_bound():
    upper = pb.certify(0.5, 0, 100, DELTA)
    lower = pb.certify(0.5, 0, 100, DELTA, bound=functools.partial(pb.bounds.seeger, side="lower"))
    signs = [np.sign(Trials.of(c, truth).room) for c in (upper, lower) for truth in (0.1, 0.9)]
    assert signs == [1, -1, -1, 1]
    assert np.isnan(Trials.upper(np.nan, 0.5).room)


def test_a_certificate_must_verify_and_keep_to_delta():
    honest = pb.certify(0.5, 0, 100, DELTA)
    for certificate in (dataclasses.replace(honest, bound=0.9), pb.certify(0.5, 0, 100, 0.3)):
        with pytest.raises(AssertionError, match="with delta"):
            Trials.of(certificate, 0.5)


def test_a_procedure_may_not_skip_a_repetition():
    def trial(rng):
        return {"shy": Trials(0.1, False)} if rng.random() < 0.5 else {}

    with pytest.raises(AssertionError, match="of 50 trials"):
        list(Case("a rigged problem", repeated(trial), 50).findings(0, 50))
