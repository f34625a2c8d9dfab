"""Build a topic model's validation profile from its training rows and its predictions for held-out rows."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Indicators
from sentmill.jobs.data.splitting import FOLD_COUNT, compute_row_key
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.novelty import compute_distances
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.metrics.classification import Numbers
from sentmill.jobs.metrics.coverage import estimate_promised_accuracies, measure_coverage
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.models.validation_profile import ValidationProfile
from sentmill.jobs.scoring.scorer import round_scores
from sentmill.jobs.training.calibration import Calibration
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from sentmill.jobs.training.inputs import FitResult, TrainingInputs
from sentmill.storage.records import Json

Indices = NDArray[np.int64]
# A mask of the training rows that are held out, and all rows' features from an encoder that has not seen those.
FoldFeatures = tuple[NDArray[np.bool_], Floats]

# Features cover whole texts, which can be far longer than the part that was trained on.
_MAX_TRAINING_ROWS, _MAX_TRAINING_CHARACTERS = 20_000, 20_000_000
# A text can be reconstructed from its own embedding, so a prototype averages at least this many different texts.
_MIN_CLUSTER_ROWS = 4
_ROWS_PER_CLUSTER, _CLUSTERS_PER_PARENT = 15, 6
# With fewer validation rows, the training rows of a frozen encoder are cross-validated for the scale of the novelty.
_SUFFICIENT_VALIDATION_ROWS = 500
# Approximate, and at least the class count. They keep the cost of `--novelty` small beside that of the model.
_MAX_PROTOTYPES, _MAX_STATIC_PROTOTYPES = 1024, 32


def profile_topic_model(
    training_inputs: TrainingInputs,
    fit_result: FitResult,
    calibration: Calibration,
    device: Device,
    progress: ProgressReporter,
) -> Json:
    """Write the profile of the saved model. Return the metrics of accuracy against coverage, if it has any."""
    request, train, valid = training_inputs.request, training_inputs.train, training_inputs.valid
    classes = np.unique([row_labels[0] if row_labels else "" for row_labels in train.labels], return_inverse=True)[1]
    # The augmented rows come last. Their mean could be close to the one text that they reword.
    rows = select_training_rows(train.inputs[: len(train) - request.plan.data.get("augmented", 0)], classes)
    if fit_result.features is None:
        model = Model(request.output_path, request.scratch / "prepared", device)
        features = compute_features(model, (train.take(rows) + valid).inputs, request.spec.precision, progress)
    else:
        features = np.concatenate([fit_result.features[rows], fit_result.features[len(train) :]])
    predicted, probabilities = calibration.decide(fit_result.valid_logits, training_inputs.multi_label)
    truth = (fit_result.valid or valid).build_indicators(training_inputs.labels)
    model_config = read_model_config(request.output_path, request.spec.name)
    folds = [(np.isin(rows, fold.held_out_rows), values[rows]) for fold, values in fit_result.fold_features]
    if not fit_result.is_encoder_trained and len(valid) < _SUFFICIENT_VALIDATION_ROWS:
        folds = split_frozen_features(features[: len(rows)], classes[rows])
    profile = write_profile(
        model_config, features, classes[rows], predicted, probabilities, 1.0 * truth, progress, folds
    )
    if training_inputs.multi_label or not len(truth):
        return {}
    return {"accuracy_by_coverage": measure_coverage(profile.confidences, truth[predicted], profile)}


def select_training_rows(inputs: Sequence[Input], classes: Indices) -> Indices:
    """Return the indices of distinct `inputs`. If they are too many or too long, the largest `classes` are sampled."""
    distinct = {compute_row_key(texts): row for row, texts in enumerate(inputs)}
    rows = np.random.default_rng(0).permutation(list(distinct.values()))
    rows = rows[np.argsort(classes[rows], kind="stable")]
    ranks = np.arange(len(rows)) - np.searchsorted(classes[rows], classes[rows])
    order = np.argsort(ranks, kind="stable")[:_MAX_TRAINING_ROWS]
    is_within_budget = np.cumsum([len(inputs[row][0]) for row in rows[order]]) <= _MAX_TRAINING_CHARACTERS
    return rows[order][is_within_budget | (ranks[order] < _MIN_CLUSTER_ROWS)]


def split_frozen_features(features: Floats, classes: Indices) -> list[FoldFeatures]:
    """Return stratified folds of `features`, which an encoder computed without having learned from their rows."""
    fold_ids = np.argsort(np.argsort(classes, kind="stable")) % FOLD_COUNT
    return [(fold_ids == fold_id, features) for fold_id in range(FOLD_COUNT)]


def compute_features(model: Model, inputs: Sequence[Input], precision: str, progress: ProgressReporter) -> Floats:
    """Return the input of the classifier's output layer for each of `inputs`."""
    outputs = model.run(
        inputs,
        model.choose_feature_precision(precision),
        "chunks",
        progress=lambda _: progress.send_heartbeat(),
        feature_layer=lambda features: features,
    )
    return outputs.values[:, len(model.model_config.labels) :]


def write_profile(
    model_config: ModelConfig,
    features: Floats,
    classes: Indices,
    predicted: Indicators,
    probabilities: Numbers,
    correctness: Numbers | None,
    progress: ProgressReporter,
    folds: Sequence[FoldFeatures] = (),
) -> ValidationProfile:
    """Write the profile into the directory of `model_config`, and return it.

    `features` has a row for each of `classes`, which are those of training rows, and then one for each validation row.
    The other arrays describe held-out rows. `correctness` is each label's probability of being right, if known.
    The held-out rows of `folds` add to the scale of the novelty.
    """
    max_count = _MAX_STATIC_PROTOTYPES if model_config.is_static else _MAX_PROTOTYPES
    is_readable: NDArray[np.bool_] = np.isfinite(features.sum(1))
    train, valid = np.vsplit(features[is_readable], [is_readable[: len(classes)].sum()])
    train, train_classes = normalize_vectors(train), classes[is_readable[: len(classes)]]
    prototypes = run_with_heartbeats(lambda: _fit_prototypes(train, train_classes, max_count), progress)
    distances = compute_distances(valid, prototypes) if len(prototypes) else np.zeros(0, np.float32)
    if len(prototypes):
        others = run_with_heartbeats(
            lambda: [_compute_fold_distances(*fold, classes, max_count) for fold in folds], progress
        )
        distances = np.concatenate([distances, *others])
    confidences, promised_accuracies = round_scores(probabilities[predicted]), np.zeros(0)
    if correctness is not None and not model_config.is_multi_label:
        promised_accuracies = estimate_promised_accuracies(confidences, correctness[predicted].astype(float))
    profile = ValidationProfile(
        predicted.nonzero()[1], confidences, promised_accuracies, prototypes, np.sort(distances)
    )
    profile.save(model_config.directory)
    return profile


def _fit_prototypes(features: Floats, classes: Indices, max_count: int, min_rows: int = _MIN_CLUSTER_ROWS) -> Floats:
    """Return a prototype for each small cluster within a class. Classes with fewer than `min_rows` are merged.

    The mean of so few rows is noisy, so a prototype lies halfway between it and the mean of its parent cluster.
    """
    classes = np.where(np.bincount(classes)[classes] < min_rows, -1, classes)
    rows_per_cluster = max(_ROWS_PER_CLUSTER, -(-len(features) // max_count))
    prototypes = [
        (cluster.mean(0) + parent.mean(0)) / 2
        for class_index in np.unique(classes)
        for parent in _split_into_clusters(features[classes == class_index], _CLUSTERS_PER_PARENT * rows_per_cluster)
        for cluster in _split_into_clusters(parent, rows_per_cluster)
        if len(cluster) >= min_rows
    ]
    return np.array(prototypes, np.float32).reshape(-1, features.shape[1])


def _split_into_clusters(features: Floats, rows_per_cluster: int) -> list[Floats]:
    if (cluster_count := len(features) // rows_per_cluster) < 2:
        return [features]
    from sklearn.cluster import KMeans  # It is slow to import, and a small training needs none.

    with warnings.catch_warnings(action="ignore"):  # Equal features give fewer clusters than requested.
        assignments = KMeans(cluster_count, n_init=1, random_state=0).fit_predict(features)
    return [features[assignments == cluster] for cluster in np.unique(assignments)]


def _compute_fold_distances(
    is_held_out: NDArray[np.bool_], features: Floats, classes: Indices, max_count: int
) -> Floats:
    """Return each held-out row's distance to the nearest prototype of the other rows."""
    others = normalize_vectors(features[~is_held_out])
    prototypes = _fit_prototypes(others, classes[~is_held_out], max_count, _MIN_CLUSTER_ROWS - 1)
    return compute_distances(features[is_held_out], prototypes)
