"""`pbjax certify`."""

import argparse
import sys
from pathlib import Path

from pbjax._numerics.rounding import digits
from pbjax.cli._arguments import reading_options
from pbjax.cli._dataset import Dataset
from pbjax.cli._printing import say
from pbjax.data import load_example, read_table
from pbjax.estimators import PACBayesClassifier, _storage


def run(arguments: argparse.Namespace) -> int:
    """Read, train, print and save."""
    a, remarks = arguments, sys.stderr if arguments.json else sys.stdout
    if (a.prior, a.predictor) == ("sequential", "deterministic"):
        raise ValueError("--prior sequential picks among its stages at random: it needs gibbs")
    if a.save is not None:
        _check_destination(a.save, a.file)
    if a.example is not None:
        table = load_example(a.example)
    else:
        set_aside = [*a.drop, *([] if a.group is None else [a.group])]
        table = read_table(a.file, text=set_aside, **reading_options(a))
    data = Dataset.of(table, a.target, a.group, a.drop)
    say(f"Read {a.file or a.example}: {'; '.join(table.notes)}.", remarks)
    say(data.summary(), remarks)
    print(file=remarks, flush=True)

    predictor = a.predictor or ("gibbs" if a.prior == "sequential" else "deterministic")
    model = PACBayesClassifier(
        delta=a.delta, kernel=a.kernel, prior=a.prior, predictor=predictor, random_state=a.seed
    ).fit(data.features, data.labels, groups=data.groups)

    print(model.certificate_.to_json() if a.json else model.certificate_, flush=True)
    for paragraph in filter(None, [_comparison(model), _advice(model, data.commonest_error())]):
        print(file=remarks)
        say(paragraph, remarks)
    remarks.flush()
    for warning in data.warnings():
        say(f"Warning: {warning}", sys.stderr)
    if a.save is not None:
        layout = {"columns": list(table.frame), "named": table.has_header}
        _storage.write(model, a.save, layout | {"target": data.labels.name})
        say(f"Saved the model to {a.save}.", remarks)
    return 0


def _check_destination(path: Path, source: str | None) -> None:
    """Fail now rather than after training."""
    if path.is_dir() or not path.parent.is_dir():
        cause = "it is a folder" if path.is_dir() else "its folder does not exist"
        raise OSError(f"the model cannot be saved to {path}: {cause}")
    if source is not None and path.exists() and path.samefile(source):
        raise OSError(f"--save would overwrite the data in {source}")


def _comparison(model: PACBayesClassifier) -> str | None:
    if model.holdout_ is None:
        return None
    return (
        "For comparison, the hold-out bound of the prior's predictor is "
        f"{digits(model.holdout_.bound, up=True, percent=True)}. That is the classifier before the "
        "posterior was trained, and not the one certified above."
    )


def _advice(model: PACBayesClassifier, guessing: float) -> str | None:
    certificate = model.certificate_
    if certificate.bound < guessing:
        return None
    if model.prior == "origin":
        remedy = "The default prior, which is learned, is usually far tighter."
    elif certificate.empirical_risk < 0.9 * guessing or certificate.n < 50:
        draws = "groups" if certificate.quantity.endswith("group") else "rows"
        remedy = f"More {draws} would help: four times as many halve the gap to the empirical risk."
        if model.prior == "learned":
            remedy += " --prior sequential makes more of those that there are."
    else:
        remedy = (
            "The classifier itself does little better than that guess, so more informative columns "
            "would help most. Check too that --target names the labels."
        )
    return (
        "This bound is no better than guessing the commonest class, which errs on "
        f"{guessing:.1%} of these rows. {remedy}"
    )
