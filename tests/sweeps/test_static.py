"""Axes of Python values: numbers that fix a shape, names and functions."""

import functools
import itertools
import math
import zipfile
from fractions import Fraction

import exact
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from pbjax import bounds, minimize, static, sweep
from pbjax.sweeps import Sweep

WIDTHS, MUS, SIZES, DELTAS = [3, 1, 2], [0.0, 1.0, 2.0], [2.25, 1.25], [0.1, 0.2]
AXES = {
    "priors": {"width": static(WIDTHS)},
    "delta": DELTAS,
    "posteriors": {"mu": MUS, "wave": [jnp.sin, jnp.cos]},
    "over": {"size": static(SIZES)},
}


def cell(width, mu, wave, size, delta, xp=jnp):
    """It has ties, failures, and an output whose shape is static."""
    value = xp.round(wave(mu * width + size + 30 * delta))
    value = xp.where(mu * width > 3, xp.nan, value)
    return {"value": value, "params": xp.full(width, mu), "sum": mu + size}


CELLS = [*itertools.product(WIDTHS, DELTAS, MUS, [np.sin, np.cos], SIZES)]
TRUTH = np.reshape(
    [cell(width, mu, wave, size, delta / 3, np)["value"] for width, delta, mu, wave, size in CELLS],
    (3, 2, 3, 2, 2),
)


@pytest.fixture(scope="module")
def whole():
    return sweep(cell, **AXES)


def test_every_cell_is_in_its_place_with_an_output_of_its_own_shape(whole):
    np.testing.assert_array_equal(whole.values, TRUTH)
    assert [x.tolist() for x in whole.outputs["params"].flat] == [[c[2]] * c[0] for c in CELLS]
    assert whole.outputs["sum"].ravel().tolist() == [c[2] + c[4] for c in CELLS]
    assert whole.counts == {"ok": 56, "nan": 16} and whole.choices == {"width": 3}
    best = whole.best()
    np.testing.assert_array_equal(best.value, np.nanmin(TRUTH, axis=(0, 2, 3)))
    for place in np.ndindex(2, 2):
        assert best.params[place].tolist() == [best.at["mu"][place]] * best.at["width"][place]
        assert best.at["wave"][place] is [jnp.sin, jnp.cos][best.index["wave"][place]]


@pytest.mark.slow
@pytest.mark.parametrize(("keep", "side"), [(2, "upper"), (50, "lower")])
def test_keep_ranks_cells_across_static_entries(keep, side):
    top = sweep(cell, **AXES, keep=keep, side=side)
    rows = TRUTH.transpose(1, 4, 0, 2, 3).reshape(2, 2, -1)
    order = np.argsort(rows if side == "upper" else -rows, kind="stable")[..., :keep]
    np.testing.assert_array_equal(top.values, np.take_along_axis(rows, order, -1))
    found = ~np.isnan(top.values)
    places = np.unravel_index(order, (3, 3, 2))
    for name, expected in zip(["width", "mu", "wave"], places, strict=True):
        np.testing.assert_array_equal(top.index[name], np.where(found, expected, -1))
    assert [*map(len, top.outputs["params"][found])] == [WIDTHS[k] for k in places[0][found]]
    np.testing.assert_array_equal(top.best().value, top.values[..., 0])
    assert top.counts == {"ok": 56, "nan": 16} and top.to_pandas().wave.isna().sum() == sum(
        ~found.ravel()
    )


def test_tables_and_files_name_a_function(whole, tmp_path):
    frame, dataset = whole.to_pandas(), whole.to_xarray()
    assert list(frame) == ["width", "delta", "mu", "wave", "size", "value", "sum"]
    assert frame.wave.tolist() == [c[3].__name__ for c in CELLS]
    assert (
        dataset.sel(width=1, delta=0.2, mu=2, wave="cos", size=2.25).value == TRUTH[1, 1, 2, 1, 0]
    )
    best = whole.best().to_pandas()
    assert list(best) == list(frame) and len(best.merge(frame)) == 4
    assert best.value.tolist() == frame.groupby(["delta", "size"], sort=False).value.min().tolist()

    whole.save(tmp_path / "file")
    again = Sweep.load(tmp_path / "file")
    assert again.to_xarray().identical(dataset) and again.axes["wave"].tolist() == ["sin", "cos"]
    np.testing.assert_equal([*again.outputs["params"].flat], [*whole.outputs["params"].flat])
    with zipfile.ZipFile(tmp_path / "file") as archive:
        assert len(archive.namelist()) < 20  # not one member for each cell


ADAM = optax.adam(0.1)


@pytest.mark.parametrize(
    ("given", "entries", "labels"),
    [
        (np.array(["b", "a"]), ["b", "a"], ["b", "a"]),
        (("auto", None, 0.5), ["auto", None, 0.5], ["auto", "None", "0.5"]),
        (static(np.array([10**10, 2])), [10**10, 2], [10**10, 2]),
        (static([1, 2.5]), [1, 2.5], [1, 2.5]),
        (static([(8,), (8, 4)]), [(8,), (8, 4)], ["(8)", "(8, 4)"]),
        (static({"small": 4, "adam": ADAM}), [4, ADAM], ["small", "adam"]),
        (both := [lambda: 0, lambda: 1], both, ["<lambda> #0", "<lambda> #1"]),
        (one := [functools.partial(bounds.catoni, c=2)], one, ["catoni(c=2)"]),
        ([ADAM], [ADAM], [type(ADAM).__name__]),
    ],
)
def test_fn_gets_the_plain_value_and_tables_its_name(given, entries, labels):
    seen = []
    grid = sweep(lambda x, delta: seen.append(x) or delta, over={"x": given}, delta=0.05)
    assert seen == entries and [*map(type, seen)] == [*map(type, entries)]
    assert grid.to_pandas().x.tolist() == labels


def test_the_shares_of_all_static_and_traced_entries_total_delta():
    grid = sweep(
        lambda delta, **_: delta,
        priors={"a": ["x", "y", "z"], "b": range(4)},
        choices={"c": static([1, 2])},
        posteriors={"d": ["p", "q"]},
        over={"e": static([5, 6])},
        weights={"a": [0.5, 0.125, 0.375]},
        delta=0.25,
    )
    shares = np.vectorize(Fraction)(grid.values.astype(float))
    assert (4 * shares.sum(axis=(0, 1, 2)) > 1 - 2e-6).all()
    assert (shares <= np.reshape([4, 1, 3], (3, 1, 1, 1, 1)) * Fraction(1, 4 * 8 * 4 * 2)).all()


def test_a_key_depends_on_the_position_in_the_whole_grid():
    def draws(axis):
        axes = {"posteriors": {"a": range(2), "b": axis}, "key": jax.random.key(0)}
        return sweep(lambda key, **_: jax.random.uniform(key), **axes, delta=0.05).values

    np.testing.assert_array_equal(draws(["x", "y", "z"]), draws(range(3)))


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 1])
def test_winners_of_different_shapes_are_certified_in_float64(keep, tmp_path):
    def figures(w, n):
        return {"risk": 0.5 / (1 + (w**2).sum() * len(w)), "kl": (w**2).sum() * len(w) ** 2, "n": n}

    def fn(width, n, delta):
        fit = minimize(lambda w: ((w - 1) ** 2).sum(), np.zeros(width), optax.sgd(0.2), steps=3)
        return {"fit": fit, **figures(fit.params, n)}

    axes = {"priors": {"width": static([4, 1])}, "over": {"n": [0, 20, 2000]}}
    with pytest.warns(RuntimeWarning, match="2 of 6 cells met NaN"):
        grid = sweep(fn, **axes, weights={"width": [0.25, 0.75]}, delta=0.05, keep=keep)
    grid.save(tmp_path / "file")
    for result in (grid, Sweep.load(tmp_path / "file")):
        with pytest.warns(RuntimeWarning, match="1 of 3 slices"):
            best = result.best()
        assert best.params[0] is None and best.certificate[0] is None
        for k, width, n, weight in [(1, 1, 20, 0.75), (2, 4, 2000, 0.25)]:
            w, c = best.params[k], best.certificate[k]
            assert w.shape == (width,) and w.dtype == np.float64 and w == pytest.approx(0.784)
            expected = figures(w, n)
            assert (c.empirical_risk, c.kl) == pytest.approx([*expected.values()][:2], rel=1e-13)
            assert c.verify() and c.ledger.delta() == pytest.approx(0.05 * weight, rel=1e-14)
            assert c.bound == pytest.approx(best.value[k], rel=1e-5)


def test_cells_may_differ_in_structure_and_in_whether_they_train():
    def fn(depth, delta):
        layers = [jnp.ones(2)] * depth
        if depth == 2:
            layers[0] = minimize(jnp.cosh, 1.0, optax.sgd(0.1), steps=1).params
        return {"value": 1 / depth, "params": {"layers": layers, "head": jnp.zeros(3)}}

    grid = sweep(fn, choices={"depth": static([1, 3, 2])}, delta=0.05)
    assert grid.status.tolist() == ["ok", "ok", "step limit"]
    assert grid.outputs["params"]["head"].shape == (3, 3) and len(grid.best().params["layers"]) == 3


def test_an_axis_of_bounds_is_charged_and_the_winner_is_certified_by_its_own(x64):
    def fn(bound, delta):
        return {"risk": 0.1, "kl": 5.0, "n": 1000, "bound": bound}

    theorems = ["mcallester", functools.partial(bounds.seeger, moment="n+1")]
    c = sweep(fn, choices={"bound": theorems}, delta=0.05).best().certificate
    expected = exact.kl_inverse(0.1, (5 + math.log(2 * 1001 / 0.05)) / 1000)
    assert c.theorem == "seeger" and c.bound == pytest.approx(float(expected), rel=1e-11)
    with pytest.raises(ValueError, match="move that axis from posteriors to choices"):
        sweep(fn, posteriors={"bound": theorems}, delta=0.05)


def hoeffding_at(lam):
    return lambda risk, kl, n, delta: risk + (kl - jnp.log(delta)) / lam + lam / (8 * n)


@pytest.mark.parametrize(
    ("name", "entries"),
    [("c", [0.5, 1.0]), ("n", [100, 200]), ("bound", [hoeffding_at(10), hoeffding_at(50)])],
)
def test_posteriors_may_not_change_the_inequality(name, entries):
    def fn(x, delta):
        return {"risk": 0.1, "kl": 2.0, "n": 100, name: x}

    options = {"delta": 0.05, "bound": "catoni"}
    with pytest.raises(ValueError, match="move that axis from posteriors to choices"):
        sweep(fn, posteriors={"x": static(entries)}, **options)
    same = sweep(fn, posteriors={"x": static([entries[0]] * 2)}, **options)
    assert same.best().certificate.ledger.combinations == 1


def test_a_returned_bound_may_have_a_traced_option():
    def fn(c, kl, delta):
        return {"risk": 0.1, "kl": kl, "n": 400, "bound": functools.partial(bounds.catoni, c=c)}

    axes = {"choices": {"c": [0.01, 0.7]}, "posteriors": {"kl": static([3.0, 2.0])}}
    best = sweep(fn, **axes, delta=0.05).best()
    expected = np.expm1(-0.07 - (2 + math.log(2 / 0.05)) / 400) / np.expm1(-0.7)
    assert best.value == pytest.approx(expected, rel=1e-4)
    assert best.certificate.bound == pytest.approx(expected, rel=1e-9)
    assert best.certificate.parameters == {"c": 0.7} and best.certificate.verify()
    with pytest.raises(ValueError, match=r"depend on 'c'.*not free"):
        sweep(fn, posteriors={"c": [0.01, 0.7], "kl": [2.0]}, delta=0.05)


def test_a_checkpoint_resumes_each_static_entry_and_knows_its_function(tmp_path):
    seen = []

    def note(x):
        seen.extend(x.ravel().tolist())
        return x

    def run(ops, order=(2, 3)):
        def fn(n, op, mu, delta):
            return jax.pure_callback(note, mu, op(mu, n), vmap_method="expand_dims")

        axes = {"over": {"n": static(order), "op": static(ops)}, "posteriors": {"mu": [5.0, 7.0]}}
        seen.clear()
        return sweep(fn, **axes, delta=0.05, checkpoint=tmp_path, batch_size=1).values.tolist()

    ops = {"first": jnp.add, "second": jnp.multiply}
    assert run(ops) == [[[7, 9], [10, 14]], [[8, 10], [15, 21]]]
    (tmp_path / "chunk-0-0-1.zip").unlink()
    (tmp_path / "chunk-1-1-0.zip").unlink()
    with pytest.raises(ValueError, match="differs in its axes"):
        run(ops, order=(3, 2))
    with pytest.raises(ValueError, match="differs in its function"):
        run(ops | {"second": jnp.subtract})
    assert not seen  # The refusal came before the missing chunk of the first entry.
    assert run(ops) == [[[7, 9], [10, 14]], [[8, 10], [15, 21]]] and seen == [9, 15]


@pytest.mark.parametrize("use", [lambda x: x if x > 1 else 0.0, jnp.zeros, np.exp, range])
def test_an_error_from_a_traced_entry_names_the_axes_and_the_remedy(use):
    with pytest.raises(TypeError, match=r"traced entries of 'x'\..*pbjax\.static"):
        sweep(lambda x, y, delta: use(x), over={"x": [1, 2], "y": ["a"]}, delta=0.05)


def test_an_error_names_the_static_entries_of_its_cells():
    with pytest.raises(KeyError, match="cells with kind = b, n = 4"):
        axes = {"kind": ["a", "b"], "n": static([4])}
        sweep(lambda kind, n, delta: {"a": delta}[kind], over=axes, delta=0.05)


@pytest.mark.parametrize(
    ("axis", "message"),
    [
        (lambda: static([]), "'x' is empty"),
        (lambda: static(3), "list of entries in a fixed order"),
        (lambda: static("abc"), "list of entries in a fixed order"),
        (lambda: static({1, 2}), "list of entries in a fixed order"),
        (lambda: static({1: 2}), "must be names"),
        (lambda: static(np.ma.array([1, 2], mask=[0, 1])), "masked"),
        (lambda: "abc", "list of names"),
        (lambda: [np.ones(1), np.ones(2)], "need pbjax.static"),
    ],
)
def test_bad_axes(axis, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(lambda x, delta: delta, over={"x": axis()}, delta=0.05)
