"""`PACBayesClassifier` and `PACBayesRegressor`, from raw rows to `predict`."""

from functools import partial

from sklearn.feature_selection import SelectKBest
from sklearn.pipeline import make_pipeline

from audits import _problems as problems
from audits._worlds import Outcomes, Sample, fitted
from audits.case import DELTA, Trials
from pbjax.estimators import PACBayesClassifier, PACBayesRegressor

classifier, regressor = partial(fitted, PACBayesClassifier), partial(fitted, PACBayesRegressor)
_SEEDS = 8


def groups_as_rows(sample: Sample) -> Outcomes:
    model = PACBayesClassifier(delta=DELTA, random_state=sample.seed())
    model.fit(sample.X, sample.y, groups="independent")
    yield "`PACBayesClassifier` without `groups`", sample.judge(model.certificate_, model.predict)


def columns_picked_first(sample: Sample) -> Outcomes:
    model = PACBayesClassifier(delta=DELTA, random_state=sample.seed())
    pipeline = make_pipeline(SelectKBest(k=20), model)
    pipeline.fit(sample.X, sample.y, pacbayesclassifier__groups=sample.groups)
    name = "`PACBayesClassifier` on columns selected with all rows"
    yield name, sample.judge(model.certificate_, pipeline.predict)


def best_seed(sample: Sample) -> Outcomes:
    models = (PACBayesClassifier(delta=DELTA, random_state=sample.seed()) for _ in range(_SEEDS))
    holdouts = (model.fit(sample.X, sample.y, groups=sample.groups).holdout_ for model in models)
    best = min(holdouts, key=lambda c: c.bound)
    yield f"The best `holdout_` of {_SEEDS} seeds, uncharged", Trials.of(best, 0.5)


def range_of_the_rows(sample: Sample) -> Outcomes:
    ends = sample.y.min(), sample.y.max()
    model = PACBayesRegressor(
        target_range=ends, loss="squared", delta=DELTA, random_state=sample.seed()
    ).fit(sample.X, sample.y, groups=sample.groups)
    name = "`PACBayesRegressor` with `target_range` read off the rows"
    yield name, sample.judge(model.certificate_, model.predict)


# With 21 rows in the bound, the exact test-set bound fails on a coin with probability 0.19.
CASES = [
    problems.NOISE.case(42, classifier(), classifier(predictor="gibbs"), repetitions=500, quick=50),
    problems.NOISE.case(100, classifier(prior="sequential", predictor="gibbs"), repetitions=200),
    problems.SEPARABLE.case(20, classifier(kernel="linear"), repetitions=500),
    problems.OVERLAP.case(60, classifier(kernel="poly"), repetitions=500),
    problems.RARE_CLASSES.case(80, classifier(), repetitions=100),
    problems.RARE_CLASSES.case(
        100, classifier(prior="sequential", predictor="gibbs"), repetitions=20
    ),
    problems.RAW_TABLE.case(120, classifier(), warns="'code' is text", repetitions=500),
    problems.COPIES.case(30, classifier(), repetitions=500),
    problems.UNEVEN_GROUPS.case(80, classifier(), regressor(target_range=(0, 1)), repetitions=200),
    problems.NOISE.case(60, regressor(target_range=(0, 1), bound="seeger"), repetitions=500),
    problems.CURVE.case(
        200,
        regressor(target_range=(-2, 2), loss="squared"),
        regressor(target_range=(-2, 2), bound="empirical_bernstein", kernel="poly"),
        repetitions=200,
    ),
    problems.OUTLIERS.case(60, regressor(target_range=(-2, 50), loss="squared"), repetitions=300),
    problems.COPIES.case(40, groups_as_rows, repetitions=40, planted=True),
    problems.WIDE_NOISE.case(60, columns_picked_first, repetitions=40, quick=20, planted=True),
    problems.NOISE.case(42, best_seed, repetitions=150, planted=True),
    problems.OUTLIERS.case(40, range_of_the_rows, repetitions=100, planted=True),
]
