"""What a release stored still opens. The manual's examples, in test_docs.py, guard programs."""

import json

import numpy as np
import optax
import pytest
import released

import pbjax as pb

RESULTS = json.loads(released.RESULTS.read_bytes())


def test_no_frozen_file_goes_unchecked():
    inputs = {"model-v1.csv", "regressor-v1.csv", "results.json", "training-v1-unfrozen.zip"}
    stored = {path.name for path in released.FROZEN.iterdir()} - inputs
    assert stored == set(RESULTS) == set(released.OPENERS)


@pytest.mark.parametrize("name", RESULTS)
def test_a_frozen_file_gives_what_it_gave_its_own_release(name, tmp_path):
    found = released.opened(name, tmp_path)
    assert found.keys() == RESULTS[name].keys()
    for part, expected in RESULTS[name].items():
        if np.asarray(expected).dtype.kind != "f" or part == "certificates":
            assert found[part] == expected, part
        else:  # another machine rounds in another way
            np.testing.assert_allclose(found[part], expected, 1e-4, 1e-6, err_msg=part)


def test_a_checkpoint_in_which_a_frozen_leaf_trained_is_refused(tmp_path):
    def is_b(tree):
        return {name: name == "b" for name in tree}

    stored = (released.FROZEN / "training-v1-unfrozen.zip").read_bytes()
    (path := tmp_path / "run.zip").write_bytes(stored)
    optimizer = optax.chain(optax.sgd(1e-4), optax.masked(optax.set_to_zero(), is_b))
    with pytest.raises(ValueError, match="masks or labels had no effect"):
        released.exact_training(path, optimizer)
    assert path.read_bytes() == stored


@pytest.mark.parametrize("name", ["model-v1-stages.pbjax", "regressor-v1.pbjax"])
def test_an_old_model_that_is_saved_again_loses_nothing(name, tmp_path):
    pb.load(released.FROZEN / name).save(again := tmp_path / "again")
    found = released.OPENERS[name](again)
    np.testing.assert_equal(found, released.OPENERS[name](released.FROZEN / name))
