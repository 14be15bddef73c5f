"""The public surface changes only on purpose, and it follows one design.

`python tests/test_surface.py > tests/public.txt` records a change. One that breaks a call from the
manual needs its upgrade step in CHANGELOG.md.
"""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import pbjax
from pbjax.cli._arguments import parser

# Other dataclasses are results. Their attributes are promised, and their constructors are not.
BUILT_BY_USERS = {
    "Categorical",
    "Clustering",
    "Dirichlet",
    "ElongatedGaussian",
    "FullGaussian",
    "Gaussian",
    "GridPrior",
    "Laplace",
    "Listed",
    "LowRankGaussian",
    "Mixture",
}


def namespaces(package=pbjax):
    yield package
    for found in pkgutil.iter_modules(getattr(package, "__path__", ())):
        if not found.name.startswith("_"):
            yield from namespaces(importlib.import_module(f"{package.__name__}.{found.name}"))


def members(cls):
    """What pbjax itself gives a class, without the setters that scikit-learn generates."""
    names = {name for base in cls.__mro__ if "pbjax" in base.__module__ for name in vars(base)}
    names |= {*getattr(cls, "__dataclass_fields__", ())}
    names |= {*re.findall(r"^ +(\w+_): ", cls.__doc__, re.M)}  # what an estimator's fit leaves
    if cls is pbjax.problems.DrawnLoss:  # its other methods are for `Problem` to call
        return ["on_rows"]
    return sorted(name for name in names if not name.startswith(("_", "set_")))


def surface():
    """Every public name, with its object if that is one to call."""
    seen = set()
    for module in namespaces():
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(thing) or thing in seen:
                yield path, None
                continue
            seen.add(thing)
            is_class = inspect.isclass(thing)
            is_result = (dataclasses.is_dataclass(thing) and not hasattr(thing, "get_params")) or (
                is_class and issubclass(thing, tuple | Exception)
            )
            is_called = callable(thing) and type(thing).__module__ not in (
                "typing",
                "collections.abc",
            )
            yield path, thing if is_called and (not is_result or name in BUILT_BY_USERS) else None
            for member in members(thing) if is_class else ():
                found = getattr(thing, member, None)
                yield (
                    f"{path}.{member}",
                    found if inspect.isroutine(found) and callable(found) else None,
                )


def parameters(thing):
    return {k: v for k, v in inspect.signature(thing).parameters.items() if k != "self"}


def written(thing):
    """The signature without its types, and with the names of functions for defaults."""
    plain = [p.replace(annotation=p.empty) for p in parameters(thing).values()]
    text = str(inspect.Signature(plain))
    for default in (p.default for p in plain if callable(p.default)):
        text = text.replace(repr(default), default.__name__)
    return text


def flags():
    (commands,) = (a for a in parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in sorted(commands.choices.items()):
        for action in command._actions[1:]:
            words = " ".join(action.option_strings) or action.dest.upper()
            choices = f" {{{', '.join(map(str, action.choices))}}}" if action.choices else ""
            yield f"pbjax {name} {words}{choices} = {action.default!r}"


SURFACE = dict(surface())
CALLABLES = {path: parameters(thing) for path, thing in SURFACE.items() if thing is not None}
LINES = [path + ("" if thing is None else written(thing)) for path, thing in SURFACE.items()]
LINES += flags()


def test_the_surface_is_the_recorded_one():
    assert Path(__file__).with_name("public.txt").read_text("utf-8").splitlines() == LINES


def test_everything_public_says_what_it_is():
    assert [path for path in CALLABLES if not inspect.getdoc(SURFACE[path])] == []


def test_options_are_keyword_only():
    positional = {
        f"{path.rpartition('.')[2]}({name})"
        for path, taken in CALLABLES.items()
        for name, p in taken.items()
        if p.default is not p.empty and p.kind != p.KEYWORD_ONLY
    }
    # Each of these is what the call is about, and not an option of it.
    assert positional == {
        *(
            "minimize(optimizer)",
            "train(optimizer)",
            "objective(key)",
            "objective(batch)",
            "main(argv)",
            "kl(prior)",
            "delta(share)",
        ),
        *("batch(size)", "examples(stop)", "integers(weight)", "error_rate(qualifier)"),
        *("certify_confusion(kl)", "certify_confusion(n)", "certify_confusion(delta)"),
        *("value(delta_mc)", "is_learnable(path)"),
        *("Gaussian(log_scale)", "Laplace(log_scale)", "curves(x)", "heat_map(x)", "heat_map(y)"),
        *("CoClustering(n_clusters)", "GraphClustering(n_clusters)", "Mixture(weights)"),
    }


def test_statistics_come_in_one_order():
    order = ["risk", "kl", "n", "delta"]
    for path, taken in CALLABLES.items():
        names = [k for k, p in taken.items() if k in order and p.kind != p.KEYWORD_ONLY]
        assert names == sorted(names, key=order.index), path


def test_a_key_comes_first_where_a_call_only_draws_and_is_named_elsewhere():
    for path, taken in CALLABLES.items():
        assert "seed" not in taken, path
        if path.endswith((".sample", ".act", ".batch", "SoftmaxPolicy.probabilities")):
            assert next(iter(taken)) == "key", path
        elif path.endswith("Problem.objective"):  # it is differentiated and mapped by position
            assert [*taken][:3] == ["posterior", "key", "batch"], path
        elif "key" in taken:
            assert taken["key"].kind == inspect.Parameter.KEYWORD_ONLY, path


# These train or simulate, or give one certificate that already covers every choice.
WITHOUT_CHOICES = ("train_posterior", "simulate", "SVMGrid.sweep", "certify_regret")


@pytest.mark.parametrize(
    "path",
    [
        path
        for path, taken in CALLABLES.items()
        if "delta" in taken and taken["delta"].kind == inspect.Parameter.KEYWORD_ONLY
    ],
)
def test_what_takes_data_has_one_total_delta_and_charges_choices(path):
    taken = CALLABLES[path]
    assert taken["delta"].default == 0.05 and "delta_mc" not in taken
    assert "mc_fraction" not in taken or taken["mc_fraction"].default == 0.2
    if not path.startswith("pbjax.estimators") and not path.endswith(WITHOUT_CHOICES):
        assert taken["choices"].default is None


if __name__ == "__main__":
    print(*LINES, sep="\n")
