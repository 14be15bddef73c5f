"""`pbjax certify`."""

import argparse
import math
import sys

import numpy as np

from pbjax._numerics.checks import POSITIVE, interval, scalar
from pbjax.certificates import Certificate
from pbjax.cli._dataset import Dataset, note_left_out, target_and_features
from pbjax.cli._identifiers import REMEDY, repeated_identifier
from pbjax.cli._printing import check_destination, say, still_working_if_unread
from pbjax.cli._reading import reader
from pbjax.data import DataError, Table, load_example
from pbjax.data._table import PERCENT
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor
from pbjax.models.linear._regressor import POWERS


def run(arguments: argparse.Namespace) -> int:
    """Read, train, print and save."""
    a, remarks = arguments, sys.stderr if arguments.json else sys.stdout
    model = _regressor(a) if a.task == "regression" else _classifier(a)
    if a.save is not None:
        check_destination("--save", a.save, a.file)
    table = _table(a)
    ends = a.range or ((-math.inf, math.inf) if a.task == "regression" else None)
    data = Dataset.of(table, a.target, a.group, a.drop, ends, a.text)
    others = table.frame.drop(columns=data.labels.name)
    if a.group is None and not a.independent and (repeat := repeated_identifier(others)):
        raise DataError(f"{repeat}: {REMEDY}")
    if (a.band or 0) >= 1 and table._writing.units.get(data.layout["target"]) == PERCENT:
        raise DataError("the target holds percentages, and 5% is read as 0.05: give --band so too")
    with still_working_if_unread(a.save is not None):
        say(f"Read {a.file or a.example}: {'; '.join(table.notes)}.", remarks)
        say(data.summary(), remarks)
        print(file=remarks, flush=True)
        for note in data.notes():
            say(f"Note: {note}", sys.stderr)

    model.fit(data.features, data.labels, groups="independent" if a.independent else data.groups)
    note_left_out(model, data.unlabelled, "label")
    if a.save is not None:
        numbering = data.features.columns[~model._is_text][list(model._left_out)]
        model._table_layout = data.layout | {"ignored": [*data.layout["ignored"], *numbering]}
        model.save(a.save)
    certificate = model.certificate_
    assert certificate is not None  # a regression has a range or a band
    print(certificate.to_json() if a.json else certificate, flush=True)
    if isinstance(model, PACBayesRegressor):
        advice = _regression_advice(model, certificate, data)
    else:
        advice = _classification_advice(model, data)
    if advice:
        print(file=remarks)
        say(advice, remarks)
    if a.save is not None:
        say(f"Saved the model to {a.save}.", remarks)
    return 0


def _table(a: argparse.Namespace) -> Table:
    """The table, with its class labels as they were written."""
    if a.example is not None:
        if a.text:
            raise ValueError("--text is for a file")
        return load_example(a.example)
    text = [*a.drop, *a.text, *([] if a.group is None else [a.group])]
    with reader(a) as read:
        if a.task == "regression":
            return read(text=text)
        if a.target is not None:
            return read(text=text, labels=[a.target])
        table = read(text=text, last_is_label=True)
        target, features = target_and_features(table, a.target, a.group, a.drop)
        # The guess is wrong if the last column went to --text, or if a column was left out.
        guessed = ({target, *features} & table._writing.verbatim) - {*map(table.column, a.text)}
        return table if guessed == {target} else read(text=text, labels=[target])


def _classifier(a: argparse.Namespace) -> PACBayesClassifier:
    if stray := [
        name for name in ("range", "band", "loss", "bound") if getattr(a, name) is not None
    ]:
        raise ValueError(f"--{stray[0]} needs --task regression")
    if (a.prior, a.predictor) == ("sequential", "deterministic"):
        raise ValueError("--prior sequential picks among its stages at random: it needs gibbs")
    predictor = a.predictor or ("gibbs" if a.prior == "sequential" else "deterministic")
    return PACBayesClassifier(
        delta=a.delta, kernel=a.kernel, prior=a.prior, predictor=predictor, random_state=a.seed
    )


def _regressor(a: argparse.Namespace) -> PACBayesRegressor:
    loss = a.loss or ("absolute" if a.band is None else "band")
    if loss in POWERS and a.band is not None:
        raise ValueError(f"--loss {loss} takes no --band")
    if loss not in POWERS and a.band is None:
        raise ValueError(f"--loss {loss} needs --band WIDTH, in the target's units")
    if a.range is None and a.band is None:
        raise ValueError(
            "--task regression needs --range LO HI: the lowest and highest target that can occur, "
            "known without looking at these rows. Or give --prior origin and --band WIDTH"
        )
    if a.prior == "sequential":
        raise ValueError("--task regression has a learned prior, or else --prior origin")
    if a.prior == "learned" and (a.band is not None or a.predictor == "gibbs"):
        flag = "--predictor gibbs" if a.band is None else "--band"
        raise ValueError(f"with --task regression, {flag} needs --prior origin")
    return PACBayesRegressor(
        target_range=None if a.range is None else interval("--range", a.range),
        loss=loss,
        band=None if a.band is None else scalar("--band", a.band, POSITIVE),
        prior=a.prior,
        predictor=a.predictor or "deterministic",
        delta=a.delta,
        bound=a.bound or "best",
        kernel=a.kernel,
        random_state=a.seed,
    )


def _regression_advice(
    model: PACBayesRegressor, certificate: Certificate, data: Dataset
) -> str | None:
    band = model.band
    if band is None:
        constant = data.constant_error(POWERS[model.loss])
    elif model.loss == "band":
        constant = data.constant_loss(lambda errors: abs(errors) > band)
    else:
        constant = data.constant_loss(lambda errors: -np.expm1(-((errors / band) ** 2)))
    if certificate.bound < constant:
        return None
    remedy = "More informative columns would help most."
    if certificate.empirical_risk < 0.9 * constant:
        remedy = "More independent rows would help"
        if band is None:
            remedy += ", and so would a narrower range if one is known"
        elif certificate.factor != 1:
            remedy += f", and --predictor gibbs saves a factor of {certificate.factor:g}"
        remedy += "."
    return (
        f"This bound is no better than predicting a constant, whose error is {constant:.4g} on "
        f"these rows. {remedy}"
    )


def _classification_advice(model: PACBayesClassifier, data: Dataset) -> str | None:
    certificate, guessing = model.certificate_, data.commonest_error()
    if certificate.bound < guessing:
        return None
    luck = 2 * (guessing * (1 - guessing) / certificate.n) ** 0.5  # two standard errors
    if model.prior == "origin":
        remedy = "The default prior, which is learned, may be tighter. More rows would help both."
    elif certificate.empirical_risk < min(0.9 * guessing, guessing - luck) or certificate.n < 50:
        draws = "rows" if data.groups is None else "groups"
        remedy = f"More {draws} would help: four times as many halve the gap to the empirical risk."
        if model.prior == "learned":
            remedy += " --prior sequential makes more of those that there are."
    else:
        remedy = (
            "The classifier itself does little better than a constant, so more informative columns "
            "would help most. Check too that --target names the labels."
        )
    return remedy  # the certificate itself makes the comparison
