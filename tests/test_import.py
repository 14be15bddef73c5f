import subprocess
import sys

import pytest

SCRIPT = """
import sys, jax
before = dict(jax.config.values)
import pbjax
pbjax.certify(0.1, 5.0, 1000, 0.05)
pbjax.load(sys.argv[1] + "/sweep-v1.zip")
print(sorted({"sklearn", "pandas", "tqdm", "matplotlib", "distrax", "numpyro"} & set(sys.modules)))
print([name for name, value in before.items() if jax.config.values[name] != value])
print(type(pbjax.load(sys.argv[1] + "/model-v1.pbjax")).__name__)
print(pbjax.models.linear.certify_svm.__name__, pbjax.estimators.PACBayesClassifier.__name__)
"""


def test_the_core_loads_alone_changes_no_jax_setting_and_leads_to_the_rest(frozen):
    line = [sys.executable, "-c", SCRIPT, frozen]
    run = subprocess.run(line, capture_output=True, text=True, check=True)
    assert run.stdout.split() == [
        "[]",
        "[]",
        "PACBayesClassifier",
        "certify_svm",
        "PACBayesClassifier",
    ]


EVERY_FILE = """
import sys, pbjax
for path in sys.argv[1:]:
    try:
        print(type(pbjax.load(path)).__name__)
    except (TypeError, ValueError) as error:  # some files need code, or another opener
        print(error)
"""


@pytest.mark.slow
def test_load_finds_every_format_although_no_model_was_imported(frozen):
    files = [*frozen.glob("*.pbjax"), *frozen.glob("*.zip")]
    found = subprocess.check_output([sys.executable, "-c", EVERY_FILE, *files], text=True)
    assert "unknown format" not in found
    assert {"Bandit", "CoClustering", "GridDensity", "MinCqClassifier"} <= {*found.splitlines()}


ONE_MODEL = """
import importlib, sys, pbjax.models
importlib.import_module("pbjax.models." + sys.argv[1])
print(*(name for name in pbjax.models.__all__ if "pbjax.models." + name in sys.modules))
"""


@pytest.mark.parametrize("name", ["finite", "neural", "vote"])
def test_importing_one_model_loads_no_other(name):
    assert subprocess.check_output([sys.executable, "-c", ONE_MODEL, name], text=True).split() == [
        name
    ]
