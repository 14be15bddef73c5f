"""Held-out counts, and the file. The bound for a Gibbs predictor is tested with its inequality."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import pbjax as pb
from pbjax import certify_confusion
from pbjax.certificates import ClassCertificates
from pbjax.cli import main

MATRIX = np.array([[500, 30, 10], [20, 300, 40], [0, 5, 95]])


def least(hits, n, delta):
    return stats.binomtest(hits, n, alternative="greater").proportion_ci(1 - delta).low


def test_held_out_rates_have_the_clopper_pearson_limits():
    found, share = certify_confusion(MATRIX, held_out=True, choices={"model": 2}), 0.05 / 18
    assert found.recall[1].bound == pytest.approx(least(300, 360, share), rel=1e-9)
    assert found.error[1].bound == pytest.approx(1 - least(300, 360, share), rel=1e-9)
    assert found.precision[2].bound == pytest.approx(least(95, 145, share), rel=1e-9)
    overlap = least(95, 150, share)
    assert found.f1[2].bound == pytest.approx(2 * overlap / (1 + overlap), rel=1e-9)
    assert found.f1[2].empirical_risk == pytest.approx(2 * 95 / (100 + 145))
    every = found.error + found.recall + found.precision + found.f1
    assert all(c.verify() and (c.delta, c.predictor) == (0.05, "deterministic") for c in every)
    assert not dataclasses.replace(found.f1[2], bound=found.f1[2].bound + 1e-6).verify()


def test_fewer_rates_get_more_of_delta():
    found = certify_confusion([[920, 12], [9, 59]], 0, 1000, 0.05, held_out=True, rates="recall")
    assert found.error[1].bound == pytest.approx(1 - least(59, 68, 0.025), rel=1e-9)
    assert found.precision == found.f1 == () and "precision" not in str(found)


@pytest.mark.parametrize("passes", [1, 3])
def test_a_gibbs_predictors_recall_is_one_less_its_error(passes):
    found = certify_confusion(passes * MATRIX, 5.0, 1000, 0.05, sampled=passes > 1)
    for error, recall in zip(found.error, found.recall, strict=True):
        assert recall.bound == pytest.approx(1 - error.bound, abs=1e-9) and recall.verify()


def test_a_class_without_rows_has_vacuous_rates():
    found = certify_confusion([[1000, 0], [0, 0]], held_out=True)
    absent = found.error[1], found.recall[1], found.precision[1], found.f1[1]
    assert all(c.vacuous and c.verify() for c in absent) and found.f1[0].bound > 0.99


@pytest.mark.parametrize(
    ("matrix", "options", "cause"),
    [
        (MATRIX / 1000, {}, "whole counts"),
        (0 * MATRIX, {}, "whole counts"),
        (jnp.bfloat16(MATRIX), {}, "whole counts"),
        (MATRIX, {"kl": 2.0}, "no kl"),
        (MATRIX, {"sampled": True}, "no draws"),
        (MATRIX, {"n": 999}, "totals 1000"),
        (MATRIX, {"rates": ["accuracy"]}, "rates must be"),
        (MATRIX, {"rates": []}, "rates must be"),
    ],
)
def test_what_cannot_be_held_out_counts_is_refused(matrix, options, cause):
    with pytest.raises(ValueError, match=cause):
        certify_confusion(matrix, held_out=True, **options)


def test_counts_are_not_taken_as_held_out_by_default():
    with pytest.raises(TypeError, match="give kl and n"):
        certify_confusion(MATRIX)


def test_the_json_is_loaded_and_verified(tmp_path, capsys):
    found, path = certify_confusion(MATRIX, held_out=True), tmp_path / "classes.json"
    path.write_text(found.to_json())
    assert pb.load(path) == found and main(["verify", str(path)]) == 0
    assert capsys.readouterr().out.count("verified") == 12
    document = json.loads(found.to_json())
    document["precision"][2]["bound"] = 0.6
    path.write_text(json.dumps(document))
    assert main(["verify", str(path)]) == 1
    for changes, cause in (
        ({"f1": document["f1"][:2]}, "one number of classes"),
        ({"f1": None}, "must hold the lists"),
        ({"f1": [1, 2, 3]}, "not a certificate"),
        ({"version": 2}, "too new"),
    ):
        with pytest.raises(ValueError, match=cause):
            ClassCertificates.from_json(json.dumps(document | changes))
