import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest

import pbjax as pb
from pbjax import plot
from pbjax.optimize import Fit

MUS, ETAS = np.array([4.0, 1, 2, 8, 16]), np.array([0.0, 2, 3])


@pytest.fixture(autouse=True)
def offscreen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def bowl(delta, **entries):
    mu, eta = entries["mu"], entries["$\\eta_{"]
    return jnp.where(mu + eta > 18, jnp.nan, (mu - 4) ** 2 + (eta - 2) ** 2 + 1 / delta)


def grid(**options):
    axes = {"posteriors": {"mu": MUS}, "priors": {"$\\eta_{": ETAS}, "delta": [0.3, 0.03]}
    return pb.sweep(bowl, **axes, **options)


def test_curves_minimise_what_they_do_not_show_and_mark_the_best():
    ax = plot.curves(grid())
    first, _, stars = ax.lines
    np.testing.assert_allclose(
        first.get_xydata(), [[1, 19], [2, 14], [4, 10], [8, 26], [16, 154]], 1e-6
    )
    np.testing.assert_allclose(sorted(stars.get_xydata().tolist()), [[4, 10], [4, 100]], 1e-6)


def test_a_heat_map_marks_the_best_cell_masks_failures_and_keeps_text_plain():
    ax = plot.heat_map(grid(), at={"delta": 0.3})
    ax.figure.canvas.draw()
    cells = ax.collections[0].get_array()
    assert cells.shape == (3, 5) and np.argwhere(cells.mask).tolist() == [[2, 4]]
    assert cells[1, 2] == pytest.approx(10) and ax.lines[0].get_xydata().tolist() == [[4, 2]]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.heat_map(grid()), "show the axis 'delta', or fix it"),
        (lambda: plot.heat_map(grid(), at={"delta": 0.1}), "no entry 0.1"),
        (lambda: plot.curves(grid(), "nu"), "got 'nu'"),
        (lambda: plot.curves(grid(), "mu", by="mu"), "2 different axes"),
        (lambda: plot.curves(grid(keep=1)), "without keep"),
        (lambda: plot.curves(grid(), labels="one"), "each of 2 curves"),
        (lambda: plot.curves(grid(), mean_over="delta"), "not delta"),
        (lambda: plot.heat_map(grid(), at={"delta": "0.3"}), "no entry '0.3'"),
        (lambda: plot.trace([1, 2]), "what minimize returns"),
    ],
)
def test_bad_requests(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()


def seeded(side="upper"):
    def fn(n, method, scale, seed, delta):
        return (len(method) + seed**2) * scale / n

    over = {"n": pb.static([2, 1]), "method": ["$a", "other"], "seed": [0.0, 1, 2]}
    return pb.sweep(fn, over=over, posteriors={"scale": [3.0, 1.0]}, delta=0.05, side=side)


def test_a_mean_over_seeds_is_taken_of_each_seeds_best_and_has_a_band():
    ax = plot.curves(seeded(), "n", by="method", mean_over="seed")
    ax.figure.canvas.draw()
    spread = np.std([0, 1, 4], ddof=1)
    for line, band, mean in zip(ax.lines, ax.collections, [2 + 5 / 3, 5 + 5 / 3], strict=True):
        np.testing.assert_allclose(line.get_xydata(), [[1, mean], [2, mean / 2]], 1e-6)
        ends = np.unique([y for x, y in band.get_paths()[0].vertices if x == 1])
        np.testing.assert_allclose(ends, [mean - spread, mean + spread], 1e-6)
    assert ax.get_legend_handles_labels()[1] == ["method = \\$a", "method = other"]


def test_labelled_sweeps_share_axes_and_the_best_lower_bound_is_the_largest():
    at = {"method": "other", "seed": 1}
    ax = plot.curves(seeded(), "n", at=at, labels="least")
    plot.curves(seeded("lower"), "n", at=at, labels=["$most"], ax=ax)
    assert [line.get_ydata().tolist() for line in ax.lines] == [[6, 3], [18, 9]]
    assert ax.get_legend_handles_labels()[1] == ["least", "\\$most"]
    assert ax.lines[0].get_color() != ax.lines[1].get_color()
    ax = plot.heat_map(seeded("lower"), "method", "scale", at={"n": 1, "seed": 0})
    assert ax.lines[0].get_xydata().tolist() == [[1, 3], [0, 3]]
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["\\$a", "other"]


def test_a_trace_ends_where_its_run_did():
    traces = np.array([[3, 2, np.nan], [4, 2, 1]])
    ax = plot.trace(Fit(None, traces[:, 0], np.array([1, 2]), traces, np.array([1, 0])))
    lines = {line.get_label(): line.get_ydata().tolist() for line in ax.lines}
    assert lines == {"converged (1)": [3, 2], "step limit (1)": [4, 2, 1]}


def test_the_parts_of_a_certificate_add_up():
    certificate = pb.certify(0.1, 5.0, 1000, 0.025, draws=60, delta_mc=np.exp(-3))
    widths = [bar.get_width() for bar in plot.certificate(certificate).patches]
    assert np.cumsum(widths) == pytest.approx([0.1, 0.2200786, certificate.bound])


def test_a_composite_certificate_is_drawn_as_risk_and_complexity(frozen):
    c = pb.Certificate.from_json((frozen / "certificate-v3.json").read_bytes())
    widths = [bar.get_width() for bar in plot.certificate(c).patches]
    assert widths == pytest.approx([c.empirical_risk, c.bound - c.empirical_risk])


@pytest.mark.parametrize("ends", [(0.002, 0.02), (0.0015, 0.06), (3, 90)])
def test_the_labels_of_a_short_logarithmic_axis_stay_apart(ends):
    grid = pb.sweep(lambda c, delta: c / 100, choices={"c": np.geomspace(*ends, 6)}, delta=0.05)
    ax = plot.curves(grid, "c", ax=plt.subplots(figsize=(3.5, 3))[1])
    ax.figure.canvas.draw()
    low, high = ax.get_xlim()
    shown = [x for x in ax.get_xticklabels(which="both") if low <= x.get_position()[0] <= high]
    boxes = [label.get_window_extent() for label in shown if label.get_text()]
    assert len(boxes) >= 3 and all(box.count_overlaps(boxes) == 1 for box in boxes)
