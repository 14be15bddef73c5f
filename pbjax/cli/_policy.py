"""The command `pbjax policy`: learn or read a policy, and bound its value from a bandit log."""

import argparse
import csv
from pathlib import Path

import numpy as np
import pandas as pd

from pbjax._numerics.checks import POSITIVE_UNIT, UNIT, WHOLE, Domain, interval
from pbjax._numerics.rounding import digits
from pbjax.cli import _columns
from pbjax.cli._output import Report, safe_cell, write_csv
from pbjax.data._errors import DataError, counted, listing, show
from pbjax.data._read import table_reader
from pbjax.data._table import Reading, Table, find_column
from pbjax.models.bandits import certify_policy, learn_policy
from pbjax.models.bandits._log import possible_propensities

_SHOWN = 10
_MOST_NAMES, _MOST_CELLS = 10**6, 10**7


def run(a: argparse.Namespace) -> None:
    """Learns a policy from a log or reads a given one, and prints its certificate."""
    (low, high), report = interval("--range", a.range), Report(a)
    if a.held_out and a.given is None:
        raise ValueError("--held-out needs --given: a policy learned from the log has seen it")
    with _columns.reader(a) as read:
        table = read(text=a.drop, labels=[a.action, *(a.state or ["state"])])
    log = _Log(table, a)
    sizes = {"round": log.rewards, "state": log.state_names, "action": log.action_names}
    size = ", ".join(counted(len(values), noun) for noun, values in sizes.items())
    mean = f"The mean {'cost' if a.costs else 'reward'} is {log.rewards.mean():.4g}."
    report.say(_columns.how_read(a.file, table), f"{size}. {mean}")
    if log.unused:
        report.say(f"Not used: {listing(log.unused)}. The policy can depend on a --state column.")

    rewards, ends = (-log.rewards, (-high, 0.0 - low)) if a.costs else (log.rewards, (low, high))
    rounds = log.states, log.actions, rewards, log.propensities
    options = ("estimator", "floor", "exact_floor", "clip", "delta", "compare", "anytime")
    terms = {name: getattr(a, name) for name in options}
    terms |= {"reward_range": ends, "listed": log.is_listed}
    if a.given is None:
        terms |= {"n_states": len(log.state_names), "n_actions": len(log.action_names)}
        found = learn_policy(*rounds, **terms)
    else:
        found = certify_policy(log.read_policy(a.given), *rounds, held_out=a.held_out, **terms)
    if a.save is not None:
        rows = ([*k, *row] for k, row in zip(log.state_names, found.policy.tolist(), strict=True))
        write_csv(a.save, [[*log.state_columns, *log.action_names], *rows])

    visits = np.bincount(log.states, minlength=len(found.policy))
    report.say("", "    rounds  probability  state: likeliest action", wrap=False)
    for state in np.argsort(-visits, kind="stable")[:_SHOWN]:
        row, name = found.policy[state], ", ".join(log.state_names[state]) or "any"
        action = log.action_names[row.argmax()]
        report.say(f"{visits[state]:10,} {row.max():12.4f}  {name}: {action}", wrap=False)
    if len(visits) > _SHOWN:
        report.say(f"  and {len(visits) - _SHOWN:,} more; --save writes them all")
    report.say("")
    value, remarks = found.certificate.bound, []
    if a.costs:
        most = digits(0.0 - value, up=True)
        remarks.append(f"A reward is minus a cost, so the policy's mean cost is at most {most}.")
    if found.gain is None:
        remarks.append("--compare tests whether it beats the logging policy, for half of δ.")
    else:
        remarks.append(
            f"The policy is {'' if found.beats_logging else 'not '}proved to beat the logging "
            f"policy: its value is at least {digits(value, up=False)}, and the logging policy's "
            f"was at most {digits(found.gain.parts['logging value'].bound, up=True)} on average."
        )
    if value < rewards.mean():
        remarks.append("The bound is below the log's mean. More rounds or exploration would help.")
    report.conclude(found.gain or found.certificate, *remarks)


class _Log:
    """A table of rounds, checked row by row, with its states and actions numbered from 0.

    A state's name is its value in each of `state_columns`. Without any, there is one state.
    """

    def __init__(self, table: Table, a: argparse.Namespace) -> None:
        frame, names = table.frame, list(table.frame)
        states = a.state or (["state"] if find_column(names, "state") else [])
        roles = [(k, getattr(a, k)) for k in ("action", "reward", "propensity")]
        used = [_column_of(table, *role) for role in [*roles, *(("state", k) for k in states)]]
        if len(set(used)) < len(used):
            raise DataError("--state, --action, --reward and --propensity need different columns")
        action, reward, propensity, *labels = (_columns.complete(frame[name]) for name in used)
        if a.actions is None:
            raise DataError(
                "name every action that could be taken with --actions, such as --actions 5 for 0 "
                f"to 4, or --actions a,b,c. The log has {listing(sorted(set(action)), 6)}"
            )
        self.state_columns, self.action_names = used[3:], _declared("--actions", a.actions)
        if shared := set(self.action_names) & set(self.state_columns):
            raise DataError(f"{show(min(shared))} names an action and a state column: rename one")
        self.actions = _positions(action, self.action_names, "--actions")
        self.is_listed = bool(a.states or not labels)  # and not read off the log
        if a.states is None:
            rows = _state_names(frame[self.state_columns])
            numbers = {name: k for k, name in enumerate(sorted(set(rows)))}
            self.states, self.state_names = np.array([numbers[row] for row in rows]), [*numbers]
        elif len(labels) == 1:
            self.state_names = [(name,) for name in _declared("--states", a.states)]
            self.states = _positions(labels[0], [k[0] for k in self.state_names], "--states")
        else:
            raise DataError("--states lists the values of one column: name it with --state")
        if len(self.state_names) * len(self.action_names) > _MOST_CELLS:
            raise DataError(f"a policy for {len(self.state_names):,} states is too large a table")
        self.rewards = _columns.within(table, reward, a.range, "--range").to_numpy(float)
        self.propensities = _in(propensity, POSITIVE_UNIT)
        if a.floor is not None and a.floor * len(self.action_names) <= 1:
            _in(propensity, possible_propensities(a.floor, len(self.action_names), "--floor"))
        if not a.independent:
            subjects = _columns.identifiers(frame.drop(columns=used))
            _columns.refuse_repeats(subjects, "keep one round of each")
        known = {*used, *(find_column(names, name) for name in a.drop)}
        self.unused = [name for name in names if name not in known]

    def read_policy(self, path: str) -> np.ndarray:
        """Reads a policy as --save writes it, and adds its further states to `state_names`."""
        columns = [*map(safe_cell, self.state_columns)]
        with table_reader(Path(path), name=path) as read:
            frame = read(Reading(header=True, keep_last=True, labels=columns)).frame
        try:
            if list(frame)[: len(columns)] != columns:
                raise DataError(f"its first columns must be {listing(self.state_columns)}")
            headings = pd.Series(list(frame)[len(columns) :], name="heading")
            order = _positions(headings, self.action_names, "--actions")
            if sorted(order) != list(range(len(self.action_names))):
                raise DataError("it needs exactly one column for each of --actions")
            policy = np.column_stack([_in(frame[name], UNIT) for name in headings[order.argsort()]])
            _in(pd.Series(policy.sum(axis=1), name="the sum"), WHOLE)
            states = _state_names(frame[columns].apply(_columns.complete))
            rows = {tuple(map(safe_cell, name)): k for k, name in enumerate(states)}
            if len(rows) < len(frame):
                raise DataError("a state has more than one row")
            picked = [rows.pop(tuple(map(safe_cell, name)), -1) for name in self.state_names]
            if self.is_listed and -1 in picked:
                state = ", ".join(self.state_names[picked.index(-1)])
                raise DataError(f"it has no row for the state {show(state)}")
            if self.is_listed and rows:
                raise DataError(f"the state {show(', '.join(min(rows)))} is not among --states")
        except DataError as error:
            raise DataError(f"{path}: {error}") from None
        self.state_names += rows
        uniform = np.full(policy.shape[1], 1 / policy.shape[1])  # for the states that it lacks
        return np.vstack([policy, uniform])[[*picked, *rows.values()]]


def _column_of(table: Table, role: str, name: str) -> str:
    try:
        return table.column(name)
    except DataError as error:
        raise DataError(f"name the column of the {role} with --{role}: {error}") from None


def _declared(option: str, text: str) -> list[str]:
    """Returns the names that an option lists. A number n stands for the names 0 to n − 1."""
    names = [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]
    if text.isdecimal():
        names = [*map(str, range(int(text)))] if int(text) <= _MOST_NAMES else []
    if not names or not all(names) or len(set(names)) < len(names):
        wanted = f"a number from 1 to {_MOST_NAMES:,}, or different names with commas"
        raise DataError(f"{option} must be {wanted}, got {show(text)}")
    return names


def _state_names(frame: pd.DataFrame) -> list[tuple[str, ...]]:
    return [*frame.astype(str).itertuples(index=False, name=None)] or [()] * len(frame)


def _positions(values: pd.Series, names: list[str], option: str) -> np.ndarray:
    """Finds each value among the declared names. A spreadsheet may have made 3 into 3.0."""
    places = {spell(name): k for spell in (safe_cell, str) for k, name in enumerate(names)}
    codes, distinct = pd.factorize(values.astype(str))
    whole = distinct.str.replace(r"^(\d+)[.,]0{1,2}$", r"\1", regex=True)
    found = [places.get(x, places.get(y, -1)) for x, y in zip(distinct, whole, strict=True)]
    numbers = np.array(found, int)[codes]
    _columns.require(values, numbers >= 0, f"which is not among {option}: {listing(names, 6)}")
    return numbers


def _in(column: pd.Series, domain: Domain) -> np.ndarray:
    """Returns a column's numbers, which must all lie in the domain."""
    values = _columns.numbers(column).to_numpy(float)
    _columns.require(column, domain.contains(values), f"but must be {domain.description}")
    return values
