"""The tables of `pbjax policy`: the log of rounds, and a policy as CSV."""

import argparse
import csv
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from pbjax._numerics.checks import POSITIVE_UNIT, UNIT, WHOLE, Domain
from pbjax.cli._dataset import within_range, without_gaps
from pbjax.cli._identifiers import repeated_identifier
from pbjax.cli._printing import safe_cell, write_csv
from pbjax.cli._reading import require_fractions, truths_as_numbers
from pbjax.data import DataError, Table
from pbjax.data._errors import listing, show
from pbjax.data._names import find_column
from pbjax.data._options import Options
from pbjax.data._read import table_reader
from pbjax.models.bandits._log import possible_propensities

_MOST_NAMES, _MOST_CELLS = 10**6, 10**7


@dataclasses.dataclass(frozen=True)
class Rounds:
    """What `pbjax policy` works on.

    Attributes:
        state_names: For each state, its value in each of `state_columns`.
        is_listed: Whether the states were known beforehand, and not read off the log.
        unused: The columns that have no role and were not dropped.
    """

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    propensities: np.ndarray
    state_columns: list[str]
    state_names: list[tuple[str, ...]]
    action_names: list[str]
    is_listed: bool
    unused: list[str]

    @classmethod
    def of(cls, table: Table, a: argparse.Namespace, ends: tuple[float, float]) -> Self:
        """Check every row. With no column for it, all rounds share one state."""
        has_state = find_column(list(table.frame), "state") is not None
        columns = [_role_column(table, "state", name) for name in a.state or ["state"] * has_state]
        roles = {
            k: _role_column(table, k, getattr(a, k)) for k in ("action", "reward", "propensity")
        }
        if len({*columns, *roles.values()}) < len(columns) + len(roles):
            raise DataError("--state, --action, --reward and --propensity need different columns")
        if table.frame.empty:
            raise DataError("the log has no rounds")
        action, reward, propensity = (
            without_gaps(table.frame[v], f"the {k}") for k, v in roles.items()
        )
        if a.actions is None:
            raise DataError(
                "name every action that could be taken with --actions, such as --actions 5 for 0 "
                f"to 4, or --actions a,b,c. The log has {listing(sorted(set(action)), 6)}"
            )
        action_names = _declared_names("--actions", a.actions)
        if shared := set(action_names) & set(columns):
            raise DataError(f"{show(min(shared))} names an action and a state column: rename one")
        actions = _declared_positions(action, action_names, "--actions")
        labels = [without_gaps(table.frame[column], "the state") for column in columns]
        states, state_names = _states(labels, a.states, len(actions))
        if len(state_names) * len(action_names) > _MOST_CELLS:
            raise DataError(f"a policy for {len(state_names):,} states is too large a table")
        require_fractions(table, roles["reward"], "--range", ends)
        flags = truths_as_numbers(reward)
        rewards = within_range(reward if flags is None else flags, *ends).to_numpy(float)
        propensities = _numbers_in(propensity, POSITIVE_UNIT)
        if a.floor is not None and a.floor * len(action_names) <= 1:
            _numbers_in(propensity, possible_propensities(a.floor, len(action_names), "--floor"))
        others = table.frame.drop(columns=[*columns, *roles.values()])
        if not a.independent and (repeat := repeated_identifier(others)):
            raise DataError(
                f"{repeat}: keep one round of each, or pass --independent if the rounds are "
                "separate draws all the same"
            )
        known = {*columns, *roles.values(), *(find_column(list(table.frame), k) for k in a.drop)}
        unused = [name for name in table.frame if name not in known]
        return cls(
            states=states,
            actions=actions,
            rewards=rewards,
            propensities=propensities,
            state_columns=columns,
            state_names=state_names,
            action_names=action_names,
            is_listed=bool(a.states or not columns),
            unused=unused,
        )


def write_policy(path: Path, policy: np.ndarray, rounds: Rounds) -> None:
    """A row for each state: its name, and then the probability of each action."""
    rows = [[*name, *row] for name, row in zip(rounds.state_names, policy.tolist(), strict=True)]
    write_csv(path, [[*rounds.state_columns, *rounds.action_names], *rows])


def read_policy(path: str, rounds: Rounds) -> tuple[np.ndarray, Rounds]:
    """Such a file as a table, and the rounds with any further states that it names."""
    width = len(rounds.state_columns)
    columns = [*map(safe_cell, rounds.state_columns)]
    with table_reader(Path(path), name=path) as read:
        frame = read(Options(header=True, keep_last=True, labels=columns)).frame
    try:
        if list(frame)[:width] != columns:
            raise DataError(f"its first columns must be {listing(rounds.state_columns)}")
        headings = pd.Series(list(frame)[width:], name="heading")
        order = _positions(headings, rounds.action_names)
        if sorted(order) != list(range(len(rounds.action_names))):
            raise DataError(f"it needs one column for each action: {listing(rounds.action_names)}")
        chances = (without_gaps(frame[name], "the action") for name in headings[np.argsort(order)])
        table = np.column_stack([_numbers_in(column, UNIT) for column in chances])
        _numbers_in(pd.Series(table.sum(axis=1), name="the policy"), WHOLE)
        labels = [without_gaps(frame[name], "the state") for name in list(frame)[:width]]
        rows = {
            tuple(map(safe_cell, name)): k
            for k, name in enumerate(_state_names(labels, len(frame)))
        }
        if len(rows) < len(frame):
            raise DataError("a state has more than one row")
        picked = [rows.pop(tuple(map(safe_cell, name)), -1) for name in rounds.state_names]
        if -1 in picked and rounds.is_listed:
            state = ", ".join(rounds.state_names[picked.index(-1)])
            raise DataError(f"it has no row for the state {show(state)}")
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    if rows and rounds.is_listed:
        raise DataError(f"{path}: the state {show(', '.join(min(rows)))} is not among --states")
    wider = dataclasses.replace(rounds, state_names=[*rounds.state_names, *rows])
    table = np.vstack([table, np.full(table.shape[1], 1 / table.shape[1])])  # for the other states
    return table[[*picked, *rows.values()]], wider


def _role_column(table: Table, role: str, name: str) -> str:
    try:
        return table.column(name)
    except DataError as error:
        raise DataError(f"name the column of the {role} with --{role}: {error}") from None


def _declared_names(option: str, text: str) -> list[str]:
    """A number n stands for the names 0 to n − 1."""
    if text.isdecimal():
        if not 1 <= int(text) <= _MOST_NAMES:
            raise DataError(f"{option} must be from 1 to {_MOST_NAMES:,}, got {text}")
        return [str(k) for k in range(int(text))]
    names = [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [""])]
    if not all(names) or len(set(names)) < len(names):
        raise DataError(
            f"{option} must be a number or different names with commas, got {show(text)}"
        )
    return names


def _states(
    labels: Sequence[pd.Series], declared: str | None, n: int
) -> tuple[np.ndarray, list[tuple[str, ...]]]:
    """The number of each round's state, and the name of each number."""
    if declared is None:
        rows = _state_names(labels, n)
        numbers = {name: k for k, name in enumerate(sorted(set(rows)))}
        return np.array([numbers[row] for row in rows]), list(numbers)
    if len(labels) != 1:
        raise DataError("--states lists the values of one column: name it with --state")
    names = _declared_names("--states", declared)
    return _declared_positions(labels[0], names, "--states"), [(name,) for name in names]


def _state_names(labels: Sequence[pd.Series], n: int) -> list[tuple[str, ...]]:
    """The name of the state in each of n rows. Without columns, all have the empty name."""
    return list(zip(*(column.astype(str) for column in labels), strict=True)) or [()] * n


def _positions(values: pd.Series, names: list[str]) -> np.ndarray:
    """Where each value stands among the names, or −1. A spreadsheet may have made 3 into 3.0."""
    places = {safe_cell(name): k for k, name in enumerate(names)} | {
        x: k for k, x in enumerate(names)
    }
    codes, distinct = pd.factorize(values.astype(str))
    whole = distinct.str.replace(r"^(\d+)[.,]0{1,2}$", r"\1", regex=True)
    found = [places.get(x, places.get(y, -1)) for x, y in zip(distinct, whole, strict=True)]
    return np.array(found, int)[codes]


def _declared_positions(values: pd.Series, names: list[str], option: str) -> np.ndarray:
    numbers = _positions(values, names)
    row = int(numbers.argmin())
    if numbers[row] < 0:
        raise DataError(
            f"column {show(values.name)} is {show(str(values.iloc[row]))} in data row {row + 1}, "
            f"which is not among {option}: {listing(names, 6)}"
        )
    return numbers


def _numbers_in(values: pd.Series, domain: Domain) -> np.ndarray:
    name = show(values.name)
    if values.dtype.kind == "O":
        raise DataError(f"column {name} must hold numbers")
    numbers = values.to_numpy(float)
    if (outside := ~domain.contains(numbers)).any():
        raise DataError(
            f"{name} is {numbers[outside][0]:g} in data row {outside.argmax() + 1}, but must be "
            f"{domain.description}"
        )
    return numbers
