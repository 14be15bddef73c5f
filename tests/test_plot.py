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
        (lambda: plot.trace([1, 2]), "what minimize returns"),
    ],
)
def test_bad_requests(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()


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
