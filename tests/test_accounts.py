"""Every certificate is worked out again, and that catches whatever mistake the audit would miss."""

import csv
import dataclasses
import functools
import importlib
import pkgutil

import accounts
import pytest
from accounts import ACCOUNTS, bare, discrepancies

import audit
from audits._mistakes import MISTAKES, bounds, mistaken
from audits.case import CAUGHT, MISSED
from pbjax._rows import Counted
from pbjax.certificates import Ledger
from pbjax.certificates._claim import Claim

for module in pkgutil.iter_modules(accounts.__path__):
    importlib.import_module(f"accounts.{module.name}")


@functools.cache
def uncaught():
    """Each procedure in the record, with each mistake that applies and that no row catches."""
    rows = list(csv.DictReader(audit.RECORD.read_text("utf-8").splitlines()))
    missed, caught = (
        {
            (row["Procedure"], mistake)
            for row in rows
            for mistake in MISTAKES
            if row[mistake] == word
        }
        for word in (MISSED, CAUGHT)
    )
    return missed - caught


def test_every_mistake_that_the_audit_misses_is_left_to_a_test_here():
    """The tests below check in turn that they catch what is left to them."""
    left = {name for name, _ in uncaught() if not bare.bound_in(name)}
    assert {name for name in left if not any(a.covers(name) for a in ACCOUNTS.values())} == set()


@pytest.mark.slow
@pytest.mark.parametrize("name", ACCOUNTS)
def test_the_certificate_is_as_worked_out_and_a_mistaken_one_is_not(name, monkeypatch):
    found, caught = list(ACCOUNTS[name](monkeypatch)), set()
    assert [discrepancies(*pair) for pair in found] == [set()] * len(found)
    for certificate, expected in found:
        for mistake in MISTAKES:
            if abs((wrong := mistaken(certificate, mistake)).bound - certificate.bound) > 1e-4:
                assert "bound" in discrepancies(wrong, expected)
                caught.add(mistake)
    assert caught >= {mistake for each, mistake in uncaught() if ACCOUNTS[name].covers(each)}


def recording(mistake, honest=Claim.certify):
    """Every certificate comes from this one method, and would still verify with the mistake."""
    return Claim, "certify", lambda *given: mistaken(honest(*given), mistake)


def blind_to(field, honest=Ledger.delta):
    return (
        Ledger,
        "delta",
        lambda own, *share: honest(dataclasses.replace(own, **{field: {}}), *share),
    )


def on_top(ledger, fraction, compared=None):
    shares = {**ledger.shares, "monte_carlo": fraction * ledger.total}
    return dataclasses.replace(ledger, shares=shares)


PLANTED = {
    **{mistake: ("ridge", *recording(mistake)) for mistake in MISTAKES},
    "a list is free": ("given_policy", Ledger, "charging", lambda ledger, _: ledger),
    "sampling is paid on top of delta": ("tails", Ledger, "sampling", on_top),
    "weights are equal": ("given_figures", *blind_to("weights")),
    "rivals are free": ("given_figures", *blind_to("compared")),
    "rows count for groups": ("holdout", Counted, "n", property(lambda own: len(own.rows))),
}


@pytest.mark.parametrize("mistake", PLANTED)
def test_a_mistake_that_is_planted_in_the_library_is_caught(mistake, monkeypatch):
    name, *patch = PLANTED[mistake]
    monkeypatch.setattr(*patch)
    assert any("bound" in discrepancies(*pair) for pair in ACCOUNTS[name](monkeypatch))


@pytest.mark.parametrize("name", bare.FUNCTIONS)
def test_a_bare_bound_is_as_worked_out_and_a_mistaken_one_is_not(name, x64):
    value, expected = bare.worked_out(name)
    assert value() == pytest.approx(expected, rel=1e-6)
    for mistake in {mistake for each, mistake in uncaught() if bare.bound_in(each) == name}:
        with bounds.making(mistake):
            assert value() != pytest.approx(expected, rel=1e-4)
