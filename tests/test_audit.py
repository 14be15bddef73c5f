"""The quick part of the coverage audit, and that the audit is able to fail."""

import ast
import collections
import csv
import dataclasses
import functools
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

import audit
import pbjax as pb
from audits._mistakes import MISTAKES, bounds, mistaken
from audits._worlds import guarded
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


def rigged(violations, *, vacuous=False, refusals=0, room=-0.1, warning=None, **options):
    def run(rng, repetitions):
        if warning:
            warnings.warn(warning, stacklevel=1)
        rooms = np.where(np.arange(repetitions) < violations, room, 0.1)
        refused = np.arange(repetitions)[::-1] < refusals
        return {"rigged": Trials(rooms, np.full(repetitions, vacuous), refused=refused)}

    return Case("a rigged problem", run, 1000, **options)


@pytest.mark.parametrize(
    ("case", "verdict", "status"),
    [
        (rigged(240), "holds", 0),
        (rigged(245), "VIOLATED", 1),
        (rigged(245, room=np.nan), "VIOLATED", 1),
        (rigged(0, vacuous=True), "VACUOUS", 1),
        (rigged(245, planted=True), "caught", 0),
        (rigged(240, planted=True), "MISSED", 1),
        (rigged(0, refusals=11), "REFUSED", 1),
        (rigged(0, refusals=1000, may_refuse=True), "refused", 0),
        (rigged(245, refusals=700, may_refuse=True), "VIOLATED", 1),
        (rigged(0, warning="a surprise", warns="no surprise"), "RAISED", 1),
        (rigged(0, warning="this is no surprise", warns="no surprise"), "holds", 0),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_one_bad_row_decides_the_exit_status(case, verdict, status, monkeypatch, capsys):
    monkeypatch.setattr(audit, "cases", lambda part: [case, rigged(0)])
    monkeypatch.setattr("jax.clear_caches", lambda: None)  # the other tests need them
    monkeypatch.setattr(sys, "argv", ["audit.py", "planted"])
    with pytest.raises(SystemExit) as stop:
        audit.main()
    assert stop.value.code == status
    assert capsys.readouterr().out.splitlines()[2].endswith(f"| {verdict} |")


def test_recording_a_part_keeps_the_others(tmp_path, monkeypatch):
    (path := tmp_path / "audit.csv").write_text("Part\nplanted,old,a problem\nvotes,kept\n")
    monkeypatch.setattr(audit, "RECORD", path)
    audit.record("planted", [*map(audit.cells, rigged(3).findings(0, 1000))])
    heading, new, kept = csv.reader(path.read_text("utf-8").splitlines())
    assert (new[:4], kept) == (
        ["planted", "rigged", "a rigged problem", "3 of 1,000"],
        ["votes", "kept"],
    )
    assert len(heading) == len(new)


def test_the_manual_reports_what_is_recorded():
    rows = list(csv.DictReader(audit.RECORD.read_text("utf-8").splitlines()))
    verdicts = collections.Counter(row["Verdict"] for row in rows)
    assert {row["Part"] for row in rows} == set(audit.parts())
    assert set(verdicts) == {"holds", "caught", "refused"}
    for page in ("README.md", "docs/validity.md"):
        text = " ".join((SCRIPTS.parent / page).read_text("utf-8").split())
        assert f"all {verdicts['holds']} pairs" in text
        assert f"all {verdicts['caught']} planted" in text
    assert f"{verdicts['refused']} further slips" in text
    for mistake in MISTAKES:
        counts = collections.Counter(row[mistake] for row in rows)
        assert f"| {counts['caught']} | {counts['missed']} |" in text


def best_of_coins(rng):
    return {
        "coins": Trials.of(
            pb.certify(rng.binomial(50, 0.5, 1000).min() / 50, np.log(1000), 50, DELTA), 0.5
        )
    }


def bare_coins(rng, repetitions):
    risks = rng.binomial(50, 0.5, (repetitions, 1000)).min(axis=1) / 50
    return {"coins": Trials.upper(bounds.seeger(risks, 0, 50, DELTA / 1000), 0.5)}


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (repeated(best_of_coins), ["caught", "n/a", "missed", "n/a"]),
        (bare_coins, ["n/a", "caught", "missed", "n/a"]),
    ],
)
def test_a_row_says_which_mistakes_it_would_catch(run, expected):
    (found,) = Case("the best of 1,000 coins", run, 40).findings(0, 40)
    assert (found.verdict, [*map(found.under, MISTAKES)]) == ("holds", expected)


def test_a_mistaken_certificate_is_the_one_that_its_figures_would_have_given():
    def nested(kl=2, n=1, priors=9):
        inner = pb.certify(0.1, kl, 500 * n, 0.1, choices={"prior": priors})
        return pb.certify(inner, kl, 50 * n, 0.1)

    made = [mistaken(nested(), mistake).bound for mistake in MISTAKES]
    assert made == pytest.approx(
        [c.bound for c in (nested(kl=0), nested(priors=1), nested(n=2), nested())]
    )
    vote, gibbs = (pb.certify(0.1, 2, 500, 0.1, bound=name) for name in ("first_order", "seeger"))
    assert mistaken(vote, "No factor").bound == pytest.approx(gibbs.bound)


def test_only_a_refusal_for_the_expected_reason_counts_as_one():
    def trial(rng):
        return Trials.of(pb.certify(2.0, 0, 100, DELTA), 0.5)

    (found,) = guarded("a risk of 2", "`certify`", trial, 5, "risk must").findings(0, 5)
    assert (found.refused, found.violations, found.verdict) == (5, 0, "refused")
    with pytest.raises(ValueError, match="risk must"):
        list(guarded("a risk of 2", "`certify`", trial, 5, "another reason").findings(0, 5))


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
