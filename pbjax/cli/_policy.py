"""`pbjax policy`."""

import argparse
import dataclasses
import sys
from typing import TextIO

import numpy as np

from pbjax._numerics.checks import interval
from pbjax._numerics.rounding import digits
from pbjax.cli._policy_tables import Rounds, read_policy, write_policy
from pbjax.cli._printing import check_destination, say, still_working_if_unread
from pbjax.cli._reading import read_once
from pbjax.data._errors import counted, listing
from pbjax.models.bandits import CertifiedPolicy, certify_policy, learn_policy

_SHOWN = 10


def run(arguments: argparse.Namespace) -> int:
    """Read the log, learn or judge a policy, and print its certificate."""
    a, remarks = arguments, sys.stderr if arguments.json else sys.stdout
    ends = interval("--range", a.range)
    if a.held_out and a.given is None:
        raise ValueError("--held-out needs --given: a policy learned from the log has seen it")
    if a.save is not None:
        for source in (a.file, a.given):
            check_destination("--save", a.save, source)
    table = read_once(a, text=a.drop, labels=[a.action, *(a.state or ["state"])])
    rounds = Rounds.of(table, a, ends)
    with still_working_if_unread(a.save is not None):
        say(f"Read {a.file}: {'; '.join(table.notes)}.", remarks)
        say(
            f"{counted(len(rounds.rewards), 'round')}, "
            f"{counted(len(rounds.state_names), 'state')}, "
            f"{counted(len(rounds.action_names), 'action')}. The mean "
            f"{'cost' if a.costs else 'reward'} is {rounds.rewards.mean():.4g}.",
            remarks,
        )
        if rounds.unused:
            advice = "Name a column with --state if the policy should depend on it."
            say(f"Not used: {listing(rounds.unused)}. {advice}", remarks)
    if a.costs:
        rounds, ends = (
            dataclasses.replace(rounds, rewards=-rounds.rewards),
            (-ends[1], 0.0 - ends[0]),
        )

    log = rounds.states, rounds.actions, rounds.rewards, rounds.propensities
    options = ("estimator", "floor", "exact_floor", "clip", "delta", "compare", "anytime")
    terms = {name: getattr(a, name) for name in options}
    terms |= {"reward_range": ends, "listed": rounds.is_listed}
    if a.given is None:
        terms |= {"n_states": len(rounds.state_names), "n_actions": len(rounds.action_names)}
        found = learn_policy(*log, **terms)
    else:
        policy, rounds = read_policy(a.given, rounds)
        found = certify_policy(policy, *log, held_out=a.held_out, **terms)
    if a.save is not None:
        write_policy(a.save, found.policy, rounds)
    _show(found.policy, rounds, remarks)
    certificate = found.gain or found.certificate
    print(certificate.to_json() if a.json else certificate, flush=True)
    if a.costs:
        most = digits(0.0 - found.certificate.bound, up=True)
        print(file=remarks)
        say(f"A reward is minus a cost, so the policy's mean cost is at most {most}.", remarks)
    _conclude(found, rounds, remarks)
    return 0


def _show(policy: np.ndarray, rounds: Rounds, stream: TextIO) -> None:
    visits = np.bincount(rounds.states, minlength=len(policy))
    print("\n    rounds  probability  state: likeliest action", file=stream)
    for state in np.argsort(-visits, kind="stable")[:_SHOWN]:
        row, name = policy[state], ", ".join(rounds.state_names[state]) or "any"
        action = rounds.action_names[row.argmax()]
        say(f"{visits[state]:10,} {row.max():12.4f}  {name}: {action}", stream, wrap=False)
    if len(policy) > _SHOWN:
        say(f"  and {len(policy) - _SHOWN:,} more; --save writes them all", stream)
    print(file=stream)


def _conclude(found: CertifiedPolicy, rounds: Rounds, stream: TextIO) -> None:
    print(file=stream)
    if found.gain is not None:
        logging = found.gain.parts["logging value"].bound
        say(
            f"The policy is {'' if found.beats_logging else 'not '}proved to beat the logging "
            f"policy: its value is at least {digits(found.certificate.bound, up=False)}, and the "
            f"logging policy's was at most {digits(logging, up=True)} on average.",
            stream,
        )
    else:
        say("--compare tests whether it beats the logging policy, for half of δ.", stream)
    if found.certificate.bound < rounds.rewards.mean():
        say(
            "The bound is below the log's own mean reward. More rounds, fewer states or actions, "
            "or a logging policy that explores more would raise it.",
            stream,
        )
