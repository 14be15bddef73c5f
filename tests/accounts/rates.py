"""A disagreement, subgroups, and a held-out confusion matrix."""

import types

import numpy as np

import pbjax as pb
from accounts import DELTA, Parts, account, blobs, figures, group_mean


def _line(X):
    return 1 * (X[:, 0] > 0)


def _tilted(X):
    return 1 * (X[:, 0] > X[:, 1])


@account("certify_by_disagreement.*")
def disagreement(patch):
    (X, y), new, groups = blobs(90, noise=1), blobs(120, noise=1)[0], np.arange(120) % 50
    differs, share = _line(new) != _tilted(new), DELTA / 2

    def certify(reference, X, **options):
        options |= {"delta": share, "choices": {"model": 3}}
        return pb.certify_by_disagreement(_tilted, reference, X, **options)

    own = pb.certify(0.1, 2.0, 300, share, quantity="error rate")
    gibbs = types.SimpleNamespace(predict=_line, certificate=own)
    by_row = Parts(
        reference=figures("seeger", 300, 0.1, 2, delta=share),
        disagreement=figures("test_set", 120, differs.mean(), delta=share / 3),
    )
    yield certify(gibbs, new), by_row
    yield certify(gibbs, np.tile(new, (3, 1))), by_row
    pair = _line, pb.certify_holdout(_line, X, y, delta=share, groups=groups[:90])
    by_group = Parts(
        reference=figures("occam", 50, group_mean(_line(X) != y, groups[:90]), delta=share),
        disagreement=figures("occam", 50, group_mean(differs, groups), delta=share / 3),
    )
    yield certify(pair, new, groups=groups), by_group


@account(r"certify_holdout\(by=.*")
def subgroups(patch):
    (X, y), by = blobs(150, noise=1), np.repeat([0, 1, 2], [80, 50, 20])
    wrong = {str(k): (_line(X) != y)[by == k] for k in range(3)}
    each = {k: figures("test_set", len(x), x.mean(), delta=DELTA / 6) for k, x in wrong.items()}
    yield pb.certify_holdout(_line, X, y, by=by, delta=DELTA, choices={"model": 2}), Parts(each)


@account("certify_confusion, held out.*")
def held_out_confusion(patch):
    found = pb.certify_confusion([[200, 24], [12, 88]], delta=DELTA, held_out=True)
    share = {"delta": DELTA / 6}
    yield found.error[1], figures("test_set", 100, 0.12, side="upper", **share)
    yield found.recall[1], figures("test_set", 100, 0.88, side="lower", **share)
    yield found.precision[1], figures("test_set", 112, 88 / 112, side="lower", **share)
    yield found.f1[1], Parts(overlap=figures("test_set", 124, 88 / 124, side="lower", **share))
