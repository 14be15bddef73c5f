"""`pbjax select`."""

import argparse
import dataclasses
import sys

import numpy as np

from pbjax._numerics.checks import interval
from pbjax._numerics.rounding import digits
from pbjax.cli._printing import check_destination, say, write_csv
from pbjax.cli._reading import read_once
from pbjax.cli._select_tables import candidates
from pbjax.data._errors import counted, listing, show
from pbjax.models.finite import select

_SHOWN = 10


def run(arguments: argparse.Namespace) -> int:
    """Read the losses, and print one certificate with the other beside it."""
    a, remarks = arguments, sys.stderr if arguments.json else sys.stdout
    if not (a.scores or a.losses):
        raise ValueError("pass --scores if higher is better, or --losses if lower is better")
    ends = interval("--range", a.range)
    if a.weights is not None:
        check_destination("--weights", a.weights, a.file)
    table = read_once(a, text=[*a.drop, *([] if a.group is None else [a.group])])
    given = candidates(table, a, ends)
    names, losses = [*given.values], given.values.to_numpy(float)
    options = {k: getattr(a, k) for k in ("delta", "bound", "zero_one", "scores")}
    options["zero_one"] |= given.are_truths and ends == (0, 1)
    groups = "independent" if a.independent else given.groups
    found = select(losses, loss_range=ends, groups=groups, **options)
    if a.weights is not None:
        write_csv(
            a.weights, [("model", "weight"), *zip(names, found.weights.tolist(), strict=True)]
        )

    notes = [note for note in table.notes if "missing value" not in note]  # none is a candidate's
    say(f"Read {a.file}: {'; '.join(notes)}.", remarks)
    row, column = ("question", "metric") if given.are_metrics else ("row", "model")
    left = "".join(f" Left out {why}: {listing(x)}." for why, x in given.left_out.items() if x)
    say(f"{counted(len(losses), row)}, {counted(len(names), column)}.{left}", remarks)
    print(f"\n  weight {'mean score' if a.scores else 'mean loss':>10}  {column}", file=remarks)
    for k in np.argsort(-found.weights, kind="stable")[:_SHOWN]:
        say(f"{found.weights[k]:8.4f} {losses[:, k].mean():10.4g}  {names[k]}", remarks, wrap=False)
    if len(names) > _SHOWN:
        say(f"  and {len(names) - _SHOWN:,} more; --weights writes them all", remarks)
    best = show(names[found.best])
    mixed = "drawing a model by these weights for every prediction", found.certificate
    single = f"the single best {column}, {best}", found.best_certificate
    is_single = a.single or given.are_metrics  # nobody draws a metric at random
    (about, certificate), (other, second) = (single, mixed) if is_single else (mixed, single)
    if given.are_metrics:
        said = f"A row is one question, with the mean of {names[found.best]!r} over its lines."
        certificate = dataclasses.replace(certificate, assumptions=(*certificate.assumptions, said))
    print(file=remarks)
    say(f"The certificate is for {about}.", remarks)
    print(certificate.to_json() if a.json else certificate, flush=True)
    if not given.are_metrics:
        print(file=remarks)
        say(
            f"{'Without' if a.single else 'With'} --single it would be for {other}, with the bound "
            f"{digits(second.bound, up=not a.scores)}. To take the better of the two costs both δ.",
            remarks,
        )
    return 0
