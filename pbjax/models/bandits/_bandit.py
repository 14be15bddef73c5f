"""The bandit with side information, as pure functions of its state.

Its probabilities are whole numbers of *tickets*, of which a state has 2²⁴. An action is then drawn
with exactly the probability that is recorded, which the importance weights need.

Its sums are *tallies*: 64-bit fixed-point numbers, kept as a low and a high 32-bit word, which
work whether or not float64 is on. A float32 stops counting at 2²⁴. A tally adds without rounding up
to ±2³⁹, in steps of 2⁻²⁴.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pbjax._numerics.arrays import check_arguments, one_key, poison
from pbjax._numerics.checks import NON_NEGATIVE, POSITIVE, UNIT, Domain, count, is_traced, require
from pbjax.storage import Stored, require_match

TICKETS = 2.0**24  # equal parts of probability, dealt out whole so that every propensity is exact
TALLY_STEP = 2.0**-24
_WORD = 2.0**32
_HIGH_STEP = TALLY_STEP * _WORD  # what 1 in a tally's high word is worth
SQUARE_UNIT = 2.0**16  # squares are tallied in this unit, so that they have room
_CENTRE = 0.5  # taken from every reward, which halves the largest size of its weighted estimate
_FEW_ACTIONS, _MOST_ACTIONS = 64, 2**16
_SETTING = Domain("between 1e-6 and 1e6", lambda x: (x >= 1e-6) & (x <= 1e6))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bandit(Stored, format="pbjax bandit", version=2, noun="bandit"):
    """A contextual bandit learner's state, from `init`. It is a pytree, which `vmap` can stack.

    After `save` and `load`, play resumes exactly where it stopped.
    """

    _rounds: Array
    _sums: Array  # of (reward − _CENTRE)/propensity, for each state and action
    _marginal: Array  # a running mean of the policies played, which is NaN after a bad argument
    _exploration: Array
    _greed: Array
    _sharing: Array
    _squares: Array | None = None  # of the same addends. A file of version 1 has none.

    @property
    def rounds(self) -> np.ndarray:
        """The number of updates so far. Read it outside `jit` and `vmap`."""
        return tally_as_float64(self._rounds).astype(np.int64)[()]

    @property
    @jax.jit
    def policy(self) -> Array:
        """The states × actions probabilities with which `act` plays now, exploration included."""
        if self._greed.ndim:
            return jax.vmap(lambda bandit: bandit.policy)(self)
        return deal_tickets(self, self._sums, *schedule(self)) / TICKETS

    def __repr__(self) -> str:
        *_, n_states, n_actions, _ = self._sums.shape
        rounds = "…" if is_traced(self) else self.rounds
        return f"Bandit(n_states={n_states}, n_actions={n_actions}, rounds={rounds})"

    def _detach(self) -> Self:
        if np.isnan(self._marginal).any():
            raise ValueError("the bandit is NaN, and is not saved over what may be a good file")
        return self

    @classmethod
    def _from_contents(cls, contents: Self) -> Self:
        *batch, n_states, n_actions, _ = contents._sums.shape
        for name, like in vars(init(n_states, n_actions)).items():
            found, wanted = getattr(contents, name), ((*batch, *like.shape), like.dtype)
            require_match(found is None or (found.shape, found.dtype) == wanted, "arrays")
        _checked_settings(contents._exploration, contents._greed, contents._sharing)
        require("rounds", tally_as_float64(contents._rounds), NON_NEGATIVE)
        require("marginal", contents._marginal, POSITIVE)
        return jax.tree.map(jnp.asarray, contents)


def init(
    n_states: int,
    n_actions: int,
    *,
    exploration: ArrayLike = 1.0,
    greed: ArrayLike = 5.0,
    sharing: ArrayLike = 1.0,
) -> Bandit:
    """Create an untrained contextual bandit. With one state it is a plain multi-armed bandit.

    Args:
        n_states: The number N of states, which are 0 to N − 1.
        n_actions: The number K of actions, at least 2.
        exploration: In round t every action has probability at least exploration·(Kt)^(−1/3), or
            1/K if that is less. More of it costs regret, and tightens the certificate.
        greed: An action's weight grows as exp(greed·√(N/Kt)·its importance-weighted rewards).
        sharing: From 0, where states learn apart, to 1, where an action's weight also follows how
            often it is played in all states.

    Example:
        >>> bandit = init(n_states=10, n_actions=5)
        >>> action, propensity = act(jax.random.key(0), bandit, state=3)
        >>> update(bandit, 3, action, 1.0, propensity)
        Bandit(n_states=10, n_actions=5, rounds=1)
    """
    n_states, n_actions = count("n_states", n_states), count("n_actions", n_actions)
    if not 2 <= n_actions <= _MOST_ACTIONS:
        raise ValueError(f"n_actions must be between 2 and {_MOST_ACTIONS:,}, got {n_actions}")
    settings, valid = _checked_settings(exploration, greed, sharing)
    if valid.ndim:
        raise ValueError("exploration, greed and sharing must be single numbers: use vmap for more")
    marginal = poison(jnp.full(n_actions, 1 / n_actions, jnp.float32), valid)
    exploration, greed, sharing = (setting.astype(jnp.float32) for setting in settings)
    sums, squares = (jnp.zeros((n_states, n_actions, 2), jnp.uint32) for _ in range(2))
    return Bandit(jnp.zeros(2, jnp.uint32), sums, marginal, exploration, greed, sharing, squares)


def act(key: Array, bandit: Bandit, state: ArrayLike) -> tuple[Array, Array]:
    """Draw an action in a state. Return it, and its propensity: the probability that it had.

    Use a fresh key every time. The bandit does not change until `update`.
    """
    n_states = len(_checked_single(bandit)._sums)
    return _act(one_key(key), bandit, _checked_number("state", state, n_states))


def update(
    bandit: Bandit, state: ArrayLike, action: ArrayLike, reward: ArrayLike, propensity: ArrayLike
) -> Bandit:
    """Return the bandit updated with one round. A bad traced argument makes it NaN for good.

    Rewards may arrive late. Report every action once, in the order in which they were drawn.

    Args:
        bandit: The learner.
        state: What was given to `act`.
        action: What `act` returned.
        reward: A number in [0, 1].
        propensity: What `act` returned with the action.
    """
    n_states, n_actions, _ = _checked_single(bandit)._sums.shape
    cell = _checked_number("state", state, n_states), _checked_number("action", action, n_actions)
    outcome = _checked_number("reward", reward), _checked_number("propensity", propensity)
    after, is_possible = _update(bandit, *cell, *outcome)
    if not is_traced(after) and not is_possible:
        raise ValueError(
            f"propensity is {float(np.asarray(propensity)):g}, but this bandit gives every action "
            f"at least {schedule(bandit)[0] / TICKETS:g}: pass what act returned"
        )
    return after


def _checked_single(bandit: Bandit) -> Bandit:
    """Raise unless the argument is one bandit, and return it."""
    if not isinstance(bandit, Bandit):
        raise TypeError(f"bandit must come from init or update, got {type(bandit).__name__}")
    if batch := bandit._greed.shape:
        raise ValueError(f"this is a stack of bandits of shape {batch}: index its leaves, or vmap")
    return bandit


def checked_concrete(bandit: Bandit) -> Bandit:
    """Raise unless the argument is one concrete bandit that is not NaN, and return it."""
    if is_traced(_checked_single(bandit)):
        raise TypeError("bandit must be concrete here: call this outside jit and vmap")
    if np.isnan(bandit._marginal).any():
        raise ValueError("the bandit is NaN: it was given a bad argument under jit or vmap")
    return bandit


def schedule(bandit: Bandit, ahead: ArrayLike = 0) -> tuple[Array, Array]:
    """Return the exploration floor × 2²⁴ and the inverse temperature, `ahead` rounds from now."""
    n_states, n_actions, _ = bandit._sums.shape
    size = n_actions * (_tally_as_float32(bandit._rounds) + 1 + ahead)
    floor = bandit._exploration * jnp.exp(jnp.log(size) / -3)
    least = jnp.clip(jnp.floor(TICKETS * floor), 1, TICKETS // n_actions)
    return least, bandit._greed * jnp.sqrt(n_states / size)


def deal_tickets(bandit: Bandit, sums: Array, least: Array, coldness: Array) -> Array:
    """Compute the action probabilities × 2²⁴, as whole numbers that total 2²⁴ in each state."""
    n_states, n_actions, _ = bandit._sums.shape
    sharing = bandit._sharing * (n_states > 1)
    logits = coldness * _tally_as_float32(sums)
    weights = jnp.exp(logits - logits.max(axis=-1, keepdims=True))
    weights *= sharing * bandit._marginal + (1 - sharing) / n_actions
    spare = (TICKETS - n_actions * least) * (1 - (n_actions + 4) * 2.0**-23)
    tickets = least + jnp.floor(weights * (spare / weights.sum(axis=-1, keepdims=True)))
    is_last = jnp.arange(n_actions) == n_actions - 1
    return tickets + jnp.where(is_last, TICKETS - tickets.sum(axis=-1, keepdims=True), 0)


def draw_action(tickets: Array, bits: Array) -> Array:
    """Sample an action from 32 random bits, given whole-number weights that total 2²⁴."""
    if len(tickets) <= _FEW_ACTIONS:  # several times faster on a CPU, and exact all the same
        running_sum = jnp.tri(len(tickets), dtype=tickets.dtype).T
        ends = jnp.matmul(tickets, running_sum, precision="highest")
    else:
        ends = jnp.cumsum(tickets)
    # A compiler may round `deal_tickets` in two ways, and lose a ticket. The last action gets it.
    return jnp.sum(ends[:-1] <= (bits >> 8).astype(jnp.float32), dtype=jnp.int32)


def add_reward(
    bandit: Bandit, tickets: Array, state: Array, action: Array, reward: Array, propensity: Array
) -> Bandit:
    """Add one importance-weighted reward, unchecked. `advance_clock` counts the round."""
    addend, step = (reward - _CENTRE) / propensity, 1 / bandit._sums.shape[0]

    def added(tallies: Array, x: Array) -> Array:
        return tallies.at[state, action].set(_tally_plus(tallies[state, action], x))

    squares = bandit._squares
    return dataclasses.replace(
        bandit,
        _sums=added(bandit._sums, addend),
        _squares=None if squares is None else added(squares, addend**2 / SQUARE_UNIT),
        _marginal=(1 - step) * bandit._marginal + step / TICKETS * tickets,
    )


def advance_clock(bandit: Bandit, rounds: ArrayLike) -> Bandit:
    """Return the bandit with `rounds` added to its count of rounds."""
    return dataclasses.replace(bandit, _rounds=_tally_plus(bandit._rounds, jnp.float32(rounds)))


@jax.jit
def _act(key: Array, bandit: Bandit, state: Array) -> tuple[Array, Array]:
    tickets = deal_tickets(bandit, bandit._sums[state], *schedule(bandit))
    action = draw_action(tickets, jax.random.bits(key, dtype=jnp.uint32))
    return action, poison(tickets[action] / TICKETS, _is_index(state, len(bandit._sums)))


@jax.jit
def _update(
    bandit: Bandit, state: Array, action: Array, reward: Array, propensity: Array
) -> tuple[Bandit, Array]:
    n_states, n_actions, _ = bandit._sums.shape
    # The floor may come out a few roundings lower in `act`, which is compiled apart.
    least = jnp.maximum(1, jnp.floor(schedule(bandit)[0] * (1 - 2e-5)))
    is_possible = (propensity * TICKETS >= least) & (propensity <= 1)
    valid = _is_index(state, n_states) & _is_index(action, n_actions) & UNIT.contains(reward)
    reward, propensity = reward.astype(jnp.float32), propensity.astype(jnp.float32)
    tickets = deal_tickets(bandit, bandit._sums[state], *schedule(bandit))
    after = advance_clock(add_reward(bandit, tickets, state, action, reward, propensity), 1)
    marginal = poison(after._marginal, valid & is_possible)
    return dataclasses.replace(after, _marginal=marginal), is_possible


def _checked_settings(
    exploration: ArrayLike, greed: ArrayLike, sharing: ArrayLike
) -> tuple[list[Array], Array]:
    return check_arguments(
        exploration=(exploration, _SETTING), greed=(greed, _SETTING), sharing=(sharing, UNIT)
    )


def _checked_number(name: str, value: ArrayLike, length: int | None = None) -> Array:
    """Check one index below `length`, or else one number in [0, 1]. Widen a narrow integer."""
    if shape := np.shape(value):
        raise ValueError(f"{name} must be one number, got shape {shape}: use vmap or scan")
    if length is None:
        require(name, value, UNIT)
    else:
        require(name, value, Domain(f"from 0 to {length - 1}", lambda x: _is_index(x, length)))
        if not jnp.issubdtype(jnp.result_type(value), jnp.integer):
            raise TypeError(f"{name} must be an integer, got {value!r}")
    array = jnp.asarray(value)
    return array.astype(jnp.int32) if array.dtype.kind in "iu" and array.itemsize < 4 else array


def _is_index(x: Array, length: int) -> Array:
    return (x >= 0) & (x < length)


def _tally_plus(tally: Array, x: Array) -> Array:
    """Add a float32 to a 64-bit fixed-point sum, after truncating it to a multiple of 2⁻²⁴."""
    size = abs(x) / _HIGH_STEP
    whole = jnp.floor(size)
    low, high = ((size - whole) * _WORD).astype(jnp.uint32), whole.astype(jnp.uint32)
    low, high = jnp.where(x < 0, -low, low), jnp.where(x < 0, -high - (low > 0), high)
    total = tally[..., 0] + low
    return jnp.stack([total, tally[..., 1] + high + (total < low)], axis=-1)


def _tally_as_float32(tally: Array) -> Array:
    """Convert a 64-bit fixed-point sum, held as two 32-bit words, to float32."""
    low, high = tally[..., 0].astype(jnp.float32), tally[..., 1].astype(jnp.int32)
    return high.astype(jnp.float32) * _HIGH_STEP + low * TALLY_STEP


def tally_as_float64(tally: Array | np.ndarray) -> np.ndarray:
    """Convert a fixed-point sum to NumPy float64: exactly if whole, else correctly rounded."""
    words = np.asarray(tally)
    return words[..., 1].astype(np.int32) * _HIGH_STEP + words[..., 0] * TALLY_STEP
