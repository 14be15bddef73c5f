"""The argument parser of the `pbjax` command: its subcommands and their options."""

import argparse
import contextlib
import re
from pathlib import Path
from typing import Any, NoReturn

from pbjax import __version__

_RANGE: dict[str, Any] = {"nargs": 2, "type": float, "metavar": ("LO", "HI")}
_COLUMNS: dict[str, Any] = {"metavar": "COLUMN", "action": "append", "default": []}
_SEED = "of the split (0); do not shop among seeds"
_SAVE = "write the model and its certificate here"

_BOUNDS = ["best", "empirical_bernstein", "kl_variance", "seeger"]


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a later option shares its start.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def parser() -> argparse.ArgumentParser:
    """Returns the parser, which puts the name of the command in `command`."""
    top = _Parser(prog="pbjax", description="Train and choose models, and bound their true error.")
    top.add_argument("--version", action="version", version=f"pbjax {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    for name, declare, summary in [
        ("certify", _certify, "train a model on a table and bound its true error"),
        ("predict", _predict, "print a saved model's prediction for each row of a table, as CSV"),
        ("select", _select, "choose among models, from a table of their losses"),
        ("policy", _policy, "learn a policy from a log of decisions, and bound its value"),
        ("cocluster", _cocluster, "predict a table's missing entries, and bound the error"),
    ]:
        declare(command := commands.add_parser(name, help=summary, description=summary))
        _shared(command, certifies=name != "predict")
    summary = "recompute a certificate's bound by a second route"
    add = commands.add_parser("verify", help=summary, description=summary).add_argument
    add("certificate", metavar="CERTIFICATE", help="JSON (- for standard input), a model or sweep")
    return top


def _certify(command: argparse.ArgumentParser) -> None:
    add = command.add_mutually_exclusive_group(required=True).add_argument
    add("file", nargs="?", metavar="FILE", help="CSV or another table; - for standard input")
    add("--example", metavar="NAME", help="digits, iris, wine or breast_cancer")
    add, tasks = command.add_argument, ["classification", "regression"]
    add("--target", metavar="COLUMN", help="to predict: a name or a position from 1 (the last)")
    add("--task", choices=tasks, default="classification", help="(classification)")
    add("--seed", type=_seed, default=0, help=_SEED)
    add("--text", **_COLUMNS, help="it holds categories; repeatable")
    add("--save", metavar="MODEL", type=Path, help=_SAVE)
    _grouping(command)
    add = command.add_argument_group("the model").add_argument
    add("--kernel", choices=["rbf", "linear", "poly"], default="rbf", help="(rbf)")
    add("--prior", choices=["learned", "sequential", "origin"], default="learned", help="(learned)")
    add("--predictor", choices=["deterministic", "gibbs"], help="(gibbs only if sequential)")
    add = command.add_argument_group("regression").add_argument
    add("--range", **_RANGE, help="the lowest and highest target that can occur; or give --band")
    add("--band", type=float, metavar="WIDTH", help="bound the rate of errors beyond ±WIDTH")
    add("--loss", choices=["absolute", "squared", "band", "inverted_gaussian"], help="(absolute)")
    add("--bound", choices=_BOUNDS, help="(best)")


def _predict(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a file from --save, or from save in Python")
    add("file", metavar="FILE", help="a table with the model's columns")
    add("--std", action="store_true", help="also print a Gaussian process's standard deviation")


def _select(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="TABLE", help="a column for each model, or lm-evaluation-harness's samples")
    add("--range", **_RANGE, default=[0.0, 1.0], help="the lowest and highest possible loss (0 1)")
    add("--bound", default="seeger", help="such as kl_variance or coin_betting (seeger)")
    add("--keep", **_COLUMNS, help="it is a model's, though constant or like an identifier")
    add("--zero-one", action="store_true", help="every possible loss is at an end of the range")
    add("--single", action="store_true", help="certify the best model, and not a random choice")
    add("--weights", metavar="FILE", type=Path, help="write every model's weight here, as CSV")
    _grouping(command)
    add = command.add_mutually_exclusive_group().add_argument
    add("--scores", action="store_true", help="higher is better, and True is a right answer")
    add("--losses", action="store_true", help="lower is better; one of the two is required")


def _policy(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="LOG", help="a row for each round: state, action, reward and propensity")
    add("--actions", metavar="LIST", help="all possible ones: a,b,c, or 5 for 0 to 4; required")
    add("--states", metavar="LIST", help="likewise, if known beforehand, which lets them share")
    add("--range", **_RANGE, default=[0.0, 1.0], help="the lowest and highest reward (0 1)")
    add("--costs", action="store_true", help="the rewards are costs: lower is better")
    add("--compare", action="store_true", help="bound the gain over the logging policy")
    add("--anytime", action="store_true", help="allow growing the log until the bound will do")
    add("--independent", action="store_true", help="rounds that share an identifier are no copies")
    add("--given", metavar="POLICY", help="certify this policy, in the form that --save writes")
    add("--held-out", action="store_true", help="the given policy owes nothing to the log")
    add("--save", metavar="POLICY", type=Path, help="write the policy here, as CSV")
    add("--estimator", choices=["smoothing", "clipping"], help="(clipping if --floor or --clip)")
    add("--exact-floor", action="store_true", help="with --floor: no action was ever masked")
    add = command.add_mutually_exclusive_group().add_argument
    add("--floor", type=float, metavar="P", help="every action was known to have this probability")
    add("--clip", type=float, metavar="P", help="raise smaller propensities to this one")
    add = command.add_argument_group("the columns, by name or position from 1").add_argument
    add("--state", metavar="COLUMN", action="append", help="repeatable (state, if there is one)")
    for role in ("action", "reward", "propensity"):
        add(f"--{role}", metavar="COLUMN", default=role, help=f"({role})")


def _cocluster(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("file", metavar="RATINGS", help="a line for each observed entry: row, column and value")
    add("--clusters", nargs="+", type=int, metavar="N", help="of rows, and of columns (10 10)")
    add("--choose-clusters", action="store_true", help="let the bound pick up to that many")
    add("--shape", nargs="+", type=int, metavar="N", help="the most rows and columns (10⁹ each)")
    add("--labels", nargs="+", metavar="LABEL", help="the scale, known beforehand (1 2 3 4 5)")
    add("--loss", choices=["absolute", "squared", "zero_one"], help="(absolute)")
    add("--prior", choices=["combinatorial", "learned"], help="(combinatorial)")
    add("--bound", choices=_BOUNDS, help="(best)")
    add("--beta", default="bound", help="a number, or chosen by the bound or by validation (bound)")
    add("--predictor", choices=["mean", "median", "mode", "gibbs"], help="(mean, or else mode)")
    add("--graph", choices=["directed", "undirected"], help="rows and columns are the same nodes")
    add("--seed", type=_seed, default=0, help=_SEED)
    add("--save", metavar="MODEL", type=Path, help=_SAVE)
    add("--independent", action="store_true", help="entries that recur are no copies")
    add("--assignments", metavar="FILE", type=Path, help="write each item's cluster here, as CSV")
    add("--plot", metavar="IMAGE", type=Path, help="draw the reordered table: PNG, PDF or SVG")
    add = command.add_argument_group("the columns, by name or position from 1").add_argument
    for position, role in enumerate(("row", "column", "value"), 1):
        add(f"--{role}", metavar="COLUMN", default=str(position), help=f"({position})")


def _grouping(command: argparse.ArgumentParser) -> None:
    add = command.add_mutually_exclusive_group().add_argument
    add("--group", metavar="COLUMN", help="names the subject that several rows share")
    add("--independent", action="store_true", help="equal rows or identifiers arose by chance")


def _shared(command: argparse.ArgumentParser, *, certifies: bool) -> None:
    """Adds the options of every command that reads a table."""
    add = command.add_argument
    if certifies:
        add("--delta", type=_delta, default=0.05, help="the chance that the guarantee fails (0.05)")
        add("--drop", **_COLUMNS, help="ignore it; repeatable")
        add("--json", action="store_true", help="print the certificate alone, as JSON")
    add("--device", type=_device, help="cpu, gpu, or one such as gpu:1 (a GPU if there is one)")
    add("--no-cache", dest="cache", action="store_false", help="keep no compiled code on disk")
    add = command.add_argument_group("the file, where it is not detected rightly").add_argument
    add("--header", action=argparse.BooleanOptionalAction, help="whether a row names the columns")
    add("--separator", metavar="CHARACTER", help="one character, or ::, tab or space")
    add("--decimal", metavar="MARK", help=". or ,")
    add("--encoding", metavar="NAME", help="such as utf-8 or cp1252")
    add("--sheet", help="of a workbook: a name or a position from 1")
    add("--keep-last", action="store_true", help="the last row is data, not totals or a note")


def _delta(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be strictly between 0 and 1, got {text!r}")


def _device(text: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(cpu|gpu|tpu)(?::([0-9]{1,6}))?", text)):
        raise argparse.ArgumentTypeError(f"must be cpu, gpu or one such as gpu:1, got {text!r}")
    return match[1], int(match[2] or 0)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"must be a whole number below 2^32, got {text!r}")
    return int(text)
