"""Majority votes: forests in and out of their bags, boosting, MinCq and sample compression."""

from typing import Any

from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier

from audits import _problems as problems
from audits._worlds import Outcomes, Procedure, Sample, called, fitted
from pbjax.estimators import KLBoostClassifier, MinCqClassifier, SampleCompressionClassifier
from pbjax.models.vote import certify_ensemble

_VOTERS = 5
_BOUNDS = ("tandem", "chebyshev_cantelli", "first_order", "c_bound")


def forest(*bounds: str, held_out: bool = False) -> Procedure:
    """One forest under each bound. With `held_out` it is fitted on a third of the rows."""

    def procedure(sample: Sample) -> Outcomes:
        cut = len(sample.y) // 3 if held_out else None
        model = RandomForestClassifier(_VOTERS, max_samples=0.3, random_state=sample.seed())
        model.fit(sample.X[:cut], sample.y[:cut])
        for bound in bounds:
            options: dict[str, Any] = {"bound": bound, "held_out": held_out}
            vote = certify_ensemble(
                model, sample.X[cut:], sample.y[cut:], **sample.given, **options
            )
            yield called("certify_ensemble", options), sample.judge(vote.certificate, vote.predict)

    return procedure


def listed_voters(sample: Sample) -> Outcomes:
    """Each column is a voter."""
    voters = [lambda X, k=k: X[:, k].clip(0).astype(int) for k in range(sample.X.shape[1])]
    for bound in _BOUNDS if len(sample.world.labels) == 2 else ["tandem"]:
        vote = certify_ensemble(voters, sample.X, sample.y, bound=bound, **sample.given)
        yield (
            f"`certify_ensemble({bound=})` of a list",
            sample.judge(vote.certificate, vote.predict),
        )


def grouped_voters(sample: Sample) -> Outcomes:
    """Three voters that differ on the hard groups alone."""
    voters = [lambda X, k=k: 1 * (X[:, 0] > k / 4) for k in (-1, 0, 1)]
    vote = certify_ensemble(voters, sample.X, sample.y, **sample.given)
    yield "`certify_ensemble` of a list, with groups", sample.judge(vote.certificate, vote.predict)


def bagged_neighbours(sample: Sample) -> Outcomes:
    """Voters that are not trees, and that recall every row of their bag."""
    model = BaggingClassifier(
        KNeighborsClassifier(1), _VOTERS, max_samples=0.3, random_state=sample.seed()
    )
    vote = certify_ensemble(model.fit(sample.X, sample.y), sample.X, sample.y, **sample.given)
    name = "`certify_ensemble` of bagged nearest neighbours"
    yield name, sample.judge(vote.certificate, vote.predict)


def hidden(models: list[Any]) -> list[Any]:
    """As plain functions, in which no guard can see what rows they were fitted on."""
    return [lambda X, model=model: model.predict(X) for model in models]


def voters_that_saw_the_rows(sample: Sample) -> Outcomes:
    model = RandomForestClassifier(_VOTERS, bootstrap=False, random_state=sample.seed())
    trees = hidden(model.fit(sample.X, sample.y).estimators_)
    vote = certify_ensemble(trees, sample.X, sample.y, **sample.given)
    name = "`certify_ensemble` of listed voters that saw the held-out rows"
    yield name, sample.judge(vote.certificate, vote.predict)


CASES = [
    problems.BARE_MAJORITY.case(3000, listed_voters, repetitions=100),
    problems.BARE_MAJORITY.case(
        2000,
        fitted(KLBoostClassifier, voters="precomputed"),
        fitted(KLBoostClassifier, voters="precomputed", loss="exponential"),
        fitted(MinCqClassifier, voters="precomputed"),
        repetitions=200,
    ),
    problems.OVERLAP.case(2000, forest(*_BOUNDS), bagged_neighbours, repetitions=40),
    problems.RARE_CLASSES.case(
        1000, forest("tandem"), forest("first_order", held_out=True), repetitions=100
    ),
    problems.FEW_HARD_GROUPS.case(600, grouped_voters, fitted(KLBoostClassifier), repetitions=50),
    problems.SCATTERED.case(1500, listed_voters, repetitions=100),
    problems.SEPARABLE.case(100, forest("first_order"), repetitions=100),
    problems.OVERLAP.case(1000, fitted(KLBoostClassifier), repetitions=200),
    problems.SEPARABLE.case(
        1000,
        fitted(SampleCompressionClassifier, gamma=[0.5, 1]),
        fitted(SampleCompressionClassifier, gamma=1, aligned=True),
        repetitions=20,
    ),
    problems.NOISE.case(400, voters_that_saw_the_rows, repetitions=20, planted=True),
]
