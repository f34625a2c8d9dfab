import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import assign_folds
from sentmill.jobs.kinds.topics.head_fitting import build_name_examples
from sentmill.jobs.training.cross_validation import build_folds, choose_regularization
from sentmill.jobs.training.regression import Regression


def generate_features(row_count=300, dimension=120, class_count=4, signal=0.4, seed=0):
    rng = np.random.default_rng(seed)
    classes = np.arange(row_count) % class_count
    features = signal * rng.normal(size=(class_count, dimension))[classes] + rng.normal(size=(row_count, dimension))
    return (features * np.geomspace(3, 0.1, dimension) + 5).astype(np.float32), classes


@pytest.mark.parametrize("multi_label", [False, True])
def test_regression_matches_scikit_learn_with_row_weights(multi_label):
    features, classes = generate_features()
    truth, weights = np.eye(4, dtype=np.float32)[classes], np.where(classes == 0, 3, 1).astype(np.float32)
    head = Regression(features, multi_label).fit(np.arange(300), truth * weights[:, None], 8)
    reference = LogisticRegression(C=8 / features.var(0).sum(), tol=1e-9, max_iter=2000)
    reference.fit(features.astype(float), classes == 0 if multi_label else classes, weights)
    logits, expected = head.compute_logits(features), reference.predict_proba(features)
    if multi_label:
        assert expit(logits[:, 0]) == pytest.approx(expected[:, 1], abs=0.02)
    else:
        assert softmax(logits, 1) == pytest.approx(expected, abs=0.02)


def test_held_out_logits_do_not_depend_on_their_own_labels():
    features, classes = generate_features(row_count=100, signal=0)
    targets, folds = np.eye(4, dtype=np.float32)[classes], build_folds(np.arange(100) // 20)
    fit = choose_regularization([Regression(features)] * len(folds), targets, folds)
    assert (fit.logits.argmax(1) == classes).mean() < 0.4
    assert (fit.heads[0].compute_logits(features[20:]).argmax(1) == classes[20:]).mean() > 0.5


@pytest.mark.parametrize(("signal", "is_strong"), [(1, True), (8, False)])
def test_a_weak_signal_among_many_features_gets_a_strong_penalty(signal, is_strong):
    features, classes = np.random.default_rng(0).standard_normal((600, 300), np.float32), np.arange(600) % 2
    features[:, 0] = 4 * (features[:, 0] + signal * classes)
    folds = build_folds(np.arange(600) // 120)
    fit = choose_regularization([Regression(features)] * len(folds), np.eye(2, dtype=np.float32)[classes], folds)
    assert (fit.inverse_regularization < 2) == is_strong


def test_constant_features_give_the_class_frequencies():
    targets = np.eye(2, dtype=np.float32)[[0, 0, 0, 1]]
    head = Regression(np.ones((4, 3), np.float32)).fit(np.arange(4), targets, 32)
    assert softmax(head.compute_logits(np.ones((1, 3))), 1)[0] == pytest.approx([0.75, 0.25], abs=0.01)


def test_folds_are_stratified_and_keep_duplicates_together():
    rows = [(f"{label} {index}", label) for label in "ab" for index in range(10)]
    rows += [("A 0!", "b"), ("c 0", "c"), ("c 1", "c")]
    fold_ids = assign_folds(Examples([(text,) for text, _ in rows], [(label,) for _, label in rows]), seed=0)
    assert np.bincount(fold_ids[10:20]).tolist() == [2] * 5
    assert fold_ids[20] == fold_ids[0] >= 0
    assert fold_ids[21:].tolist() == [-1, -1]


def test_label_names_become_rows_unless_they_are_ids():
    examples = build_name_examples(["card_arrival", "lostCard", "7", "LABEL_0", "LABEL_1", "B"])
    assert examples == Examples([("card arrival",), ("lost Card",)], [("card_arrival",), ("lostCard",)])
