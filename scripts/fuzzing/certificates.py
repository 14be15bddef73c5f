"""A damaged certificate prints as plain text, and verifies only if it claims nothing more."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from fuzzing import damage
from fuzzing.archives import FROZEN
from fuzzing.target import Target
from pbjax import Certificate
from pbjax.certificates import ClassCertificates
from pbjax.certificates._theorems import theorem_named

_TAGS = re.compile(r'</?(div|p|strong|table|tr|ul|li|t[hd]( style="text-align:left")?)>')
_THEOREMS: dict[str, dict[str, Any]] = {
    "bernstein": {"statistics": {"variance": 0.02}, "parameters": {"form": "closed"}},
    "bet": {"statistics": {"curvature": 0.03}, "parameters": {"lam": 0.9}},
    "c_bound": {"statistics": {"disagreement": 0.15}, "parameters": {"pairs": 500}},
    "chebyshev_cantelli": {"statistics": {"tandem": 0.03}},
    "chromatic": {"parameters": {"chi": 2.0}},
    "coin_betting": {"statistics": {"centre": 0.2, "stake": 0.9}},
    "dirichlet_margin": {"statistics": {"concentration": 200.0}, "parameters": {"margin": 0.1}},
    "disintegrated": {"statistics": {"log_ratio": 2.0}},
    "exponential_loss": {"parameters": {"gamma": 2.0}, "empirical_risk": 0.7},
    "finite_alphabet": {"statistics": {"centre": 0.2, "stake": 0.9}, "parameters": {"symbols": 3}},
    "fixed_stake": {"statistics": {"curvature": 0.03}},
    "hoeffding": {"parameters": {"ratio": 1.5}},
    "kl_variance": {"statistics": {"variance": 0.02}},
    "lever": {"parameters": {"gamma": 30.0}},
    "martingale_bernstein": {"statistics": {"variance": 0.02}, "parameters": {"anytime": 1}},
    "martingale_hoeffding": {"parameters": {"width": 0.5, "ratio": 2.0}, "side": "lower"},
    "martingale_kl": {"parameters": {"drift": 1}, "side": "lower"},
    "pick_to_learn": {"kl": 0.0},
    "quadratic_loss": {"parameters": {"gamma": 1.0, "size": 1}, "empirical_risk": 0.3},
    "seeger": {"parameters": {"moment": "n+1"}, "side": "lower"},
    "split_kl": {"statistics": {"excess": 0.02}, "parameters": {"pivot": 0.4}},
    "tandem": {"parameters": {"grid": 1}},
    "test_set": {"kl": 900.0},
    "transductive": {"parameters": {"unlabelled": 100}},
    "unexpected_bernstein": {"statistics": {"second_moment": 0.03}},
    "variance": {"parameters": {"ratio": 1.2}},
    "weighted_draws": {"statistics": {"log_ratio": -1.0}, "parameters": {"c": 0.5}},
}


def of_theorem(theorem: str, **changes: Any) -> Certificate:
    """Its bound comes from the second route, which compiles nothing."""
    base = Certificate.from_json((FROZEN / "certificate-v2.json").read_bytes())
    fields = {"parameters": {}, "statistics": {}, "loss_range": (0.0, 1.0), "averaged": False}
    fields |= {
        "theorem": theorem,
        "predictor": theorem_named(theorem).predictor,
        "empirical_risk": 0.1,
    }
    draft = dataclasses.replace(base, bound=0.01, **fields | _THEOREMS[theorem] | changes)
    return dataclasses.replace(draft, bound=draft.verify().recomputed or draft.bound)


def _check(found: Certificate, intact: Certificate) -> None:
    verdict, html = found.verify(), found._repr_html_()
    assert f"{found}{html}".replace("\n", "").isprintable(), "a control character is printed"
    assert str(verdict).isprintable(), "the verdict holds a control character"
    assert not {"<", ">"} & set(_TAGS.sub("", html)), "text has become markup"
    assert verdict or found != intact, f"the intact certificate {verdict}"
    if verdict and not found.vacuous:
        gain = (intact.bound - found.bound) * (1 if found.side == "upper" else -1)
        is_same = found.side == intact.side and found.delta >= intact.delta and gain < 1e-7
        assert is_same, "a stronger claim verifies"


def _certificates(path: Path) -> Target:
    samples = [file.read_bytes() for file in sorted(FROZEN.glob("certificate-*.json"))] * 4
    samples += [of_theorem(name).to_json().encode() for name in _THEOREMS]

    def load(path: Path) -> Certificate:
        return Certificate.from_json(path.read_bytes())

    return Target(samples, [*damage.BYTES, *[damage.edited] * 8], load, _check, names_file=False)


def _classes(path: Path) -> Target:
    def load(path: Path) -> ClassCertificates:
        return ClassCertificates.from_json(path.read_bytes())

    def check(found: ClassCertificates, intact: ClassCertificates) -> None:
        assert str(found).replace("\n", "").isprintable(), "a control character is printed"
        for name, certificate in found._certificates_by_name().items():
            _check(certificate, intact._certificates_by_name()[name])

    samples = [(FROZEN / "classes-v1.json").read_bytes()]
    return Target(samples, [*damage.BYTES, *[damage.edited] * 8], load, check, names_file=False)


TARGETS = {"certificate": _certificates, "classes": _classes}
