"""A guard that reads inside a scikit-learn model refuses what it cannot read."""

import numpy as np
import pytest
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from pbjax import certify_holdout
from pbjax.models.linear import certify_svm
from pbjax.models.vote import _ensemble_members, certify_ensemble

RNG = np.random.default_rng(0)
X, NEW = (np.c_[RNG.choice([10, 20, 30], n), RNG.normal(size=(n, 2))] for n in (600, 500))
Y, NEW_Y = (1 * ((rows[:, 0] == 20) ^ (RNG.random(len(rows)) < 0.2)) for rows in (X, NEW))


def forest(kind=RandomForestClassifier, **options):
    return kind(n_estimators=5, random_state=0, **options).fit(X, Y)


@pytest.mark.parametrize(
    ("model", "name", "certify"),
    [
        (forest, "_sample_weight", certify_ensemble),
        (lambda: forest(BaggingClassifier), "_sample_weight", certify_ensemble),
        (forest, "_n_samples", certify_ensemble),
        (forest, "n_outputs_", certify_ensemble),
        (lambda: SVC(gamma=1).fit(X, Y), "_gamma", certify_svm),
        (forest, "_n_samples", certify_holdout),
    ],
)
def test_a_renamed_attribute_is_refused(model, name, certify):
    fitted = model()
    if name == "_sample_weight" and not _ensemble_members._weights_move_bags(type(fitted)):
        pytest.skip("this scikit-learn draws its bags without the weights")
    predictions = fitted.predict(X)
    fitted.predict = lambda _: predictions
    delattr(fitted, name)
    with pytest.raises(ValueError, match=f"has no {name}, without which"):
        certify(fitted, X, Y)


@pytest.mark.slow
def test_a_subclass_with_its_own_fit_has_no_trusted_bags():
    class Balanced(RandomForestClassifier):
        def fit(self, X, y):
            return super().fit(X, y)

    class Named(RandomForestClassifier):
        def score(self, X, y):
            return "mine"

    with pytest.raises(ValueError, match="Balanced has its own fit"):
        certify_ensemble(forest(Balanced), X, Y)
    assert certify_ensemble(forest(Balanced), NEW, NEW_Y, held_out=True).certificate.verify()
    plain = certify_ensemble(forest(), X, Y).certificate
    assert certify_ensemble(forest(Named), X, Y).certificate == plain


def test_a_tree_that_changes_nothing_is_a_tree():
    kinds = DecisionTreeClassifier, type("Mine", (DecisionTreeClassifier,), {})
    plain, mine = (certify_ensemble(forest(BaggingClassifier, estimator=k()), X, Y) for k in kinds)
    assert plain.certificate == mine.certificate


def test_a_tree_with_its_own_predict_is_not_read_by_its_leaves():
    class Contrary(DecisionTreeClassifier):
        def predict(self, X, check_input=True):
            return 1 - super().predict(X)

    with pytest.raises(ValueError, match="Contrary was shown the rows outside its bag"):
        certify_ensemble(forest(BaggingClassifier, estimator=Contrary()), X, Y)


needs_categories = pytest.mark.skipif(
    "categorical_features" not in RandomForestClassifier().get_params(),
    reason="forests take categorical_features from scikit-learn 1.10 on",
)


@needs_categories
def test_an_encoder_of_categories_saw_the_rows_outside_the_bags():
    with pytest.raises(ValueError, match="encoder saw every row"):
        certify_ensemble(forest(categorical_features=[0]), X, Y)
    tree = DecisionTreeClassifier(categorical_features=[0])
    with pytest.raises(ValueError, match="shown the rows outside its bag"):
        certify_ensemble(forest(BaggingClassifier, estimator=tree), X, Y)


@needs_categories
def test_such_a_forest_is_certified_on_new_rows_and_only_there():
    model = forest(categorical_features=[0])
    vote = certify_ensemble(model, NEW, NEW_Y, held_out=True)
    np.testing.assert_array_equal(
        np.mean([*vote._voters.votes(NEW)], 0), model.predict_proba(NEW)[:, 1]
    )
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_ensemble(model, X, Y, held_out=True)
    with pytest.raises(ValueError, match="trained on these rows"):
        certify_holdout(model, X, Y)
