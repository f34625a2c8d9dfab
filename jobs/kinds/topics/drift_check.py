"""The drift check of a topics job: count its results, and compare them with the model's validation profile."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from sentmill.jobs.data import shards
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.metrics.drift import TAIL_FRACTION, compare_fractions, compare_tails
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.validation_profile import MIN_ROWS_FOR_NOVELTY, ValidationProfile
from sentmill.storage.records import Json

NO_TOPIC = "(no topic)"
COLUMNS = ["topic", "topic_score", "topics", "topic_scores", "novelty", shards.ERROR]

_MIN_VALIDATION_ROWS = MIN_ROWS_FOR_NOVELTY
_MAX_LISTED_TOPICS, _MAX_NAMED_TOPICS = 10, 3
_BIN_COUNT, _CURVE_POINTS = 20, 100


class DriftCheck:
    def __init__(self, spec: TopicsSpec, model_config: ModelConfig, profile: ValidationProfile) -> None:
        self._labels, self._is_multi_label = model_config.labels, model_config.is_multi_label
        self._profile, self._row_count = profile, 0
        self._accuracy, self._min_score = spec.accuracy, spec.get_min_score(model_config)
        is_answered = profile.confidences >= (self._min_score or 0)
        # The last category is `NO_TOPIC`.
        self._validation_counts = self._count_topics(np.where(is_answered, profile.topics, len(self._labels)))
        self._job_counts = np.zeros_like(self._validation_counts)
        # A list omits the scores below the threshold. They count as 0 on both sides.
        self._confidences = profile.confidences * (is_answered | (spec.top_k is None))
        has_rows = len(profile.topics) >= _MIN_VALIDATION_ROWS
        # The profile of a multi-label model has only the topics that pass the model's own thresholds.
        changes_lists = self._is_multi_label and (spec.top_k is not None or spec.min_score is not None)
        self._compares_topics = has_rows and not changes_lists
        self._tails: dict[str, _Tail] = {}
        if has_rows and not self._is_multi_label:
            cutoff = np.quantile(self._confidences, TAIL_FRACTION, method="lower")
            self._tails["confidence"] = _Tail(self._confidences, float(cutoff), is_upper=False)
        if spec.novelty:
            quantiles = np.linspace(0, 1, len(profile.distances) + 2)[1:-1]
            self._tails["novelty"] = _Tail(quantiles, 1 - TAIL_FRACTION, is_upper=True)

    def add(self, results: pa.Table) -> None:
        """Count the `COLUMNS` of one result shard."""
        results = results.filter(results[shards.ERROR].is_null())
        self._row_count += len(results)
        if "topic" in results.column_names:
            topics, confidences = results["topic"], results["topic_score"]
        elif self._is_multi_label:
            topics, confidences = pc.list_flatten(results["topics"]), None
        else:
            topics, confidences = (
                pc.list_flatten(pc.list_slice(results[name], 0, 1, return_fixed_size_list=True))
                for name in ("topics", "topic_scores")
            )
        indices = pc.index_in(topics, pa.array(self._labels)).fill_null(len(self._labels))
        self._job_counts += self._count_topics(indices.to_numpy())
        for name, tail in self._tails.items():
            tail.add((results["novelty"] if name == "novelty" else confidences).fill_null(0).to_numpy())

    def build_metrics(self) -> Json:
        """Return the verdict as `drift`, `--accuracy`'s result as `abstention`, and chart data as `diagnostics`."""
        if not self._row_count:
            return {}
        checks = {name: tail.compare() for name, tail in self._tails.items()}
        charts: Json = {name: tail.build_histograms() for name, tail in self._tails.items()}
        if self._compares_topics and self._job_counts.any():
            checks["topics"] = self._compare_topics()
        if not checks:
            return {}
        metrics = {"drift": {"drifted": any(check["drifted"] for check in checks.values())} | checks}
        if self._accuracy:
            metrics["abstention"], charts["promised_curve"] = self._measure_abstention(), self._build_promised_curve()
        return metrics | {"diagnostics": charts}

    def _measure_abstention(self) -> Json:
        counts = {"coverage": self._job_counts, "validation_coverage": self._validation_counts}
        coverages = {name: round(float(1 - values[-1] / values.sum()), 4) for name, values in counts.items()}
        return {"promised_accuracy": self._accuracy, "min_score": self._min_score} | coverages

    def _build_promised_curve(self) -> list[list[float]]:
        """Return [coverage, the highest accuracy that can be promised with it] on the validation rows."""
        promised = np.maximum.accumulate(self._profile.promised_accuracies[np.argsort(self._profile.confidences)])
        points = np.stack([1 - np.arange(len(promised)) / len(promised), promised], 1)
        return points[:: len(points) // _CURVE_POINTS + 1].round(4).tolist()

    def _compare_topics(self) -> Json:
        has_drifted, drifted_mask = compare_fractions(self._validation_counts, self._job_counts)
        expected, observed = (counts / counts.sum() for counts in (self._validation_counts, self._job_counts))
        order = np.lexsort((-abs(observed - expected), ~drifted_mask))
        changes = [
            {
                "topic": [*self._labels, NO_TOPIC][index],
                "validation": round(float(expected[index]), 4),
                "job": round(float(observed[index]), 4),
                "drifted": bool(drifted_mask[index]),
            }
            for index in order[(expected + observed)[order] > 0][:_MAX_LISTED_TOPICS]
        ]
        drifted_topics = [change["topic"] for change in changes if change["drifted"]]
        return {"drifted": has_drifted, "drifted_topics": drifted_topics, "diagnostics": {"largest_changes": changes}}

    def _count_topics(self, indices: np.ndarray) -> np.ndarray:
        return np.bincount(indices, minlength=len(self._labels) + 1)


class _Tail:
    """Counts the values from `cutoff` upwards or downwards, and keeps a histogram of all."""

    def __init__(self, validation_values: np.ndarray, cutoff: float, is_upper: bool) -> None:
        self._validation_values, self._cutoff, self._is_upper = validation_values, cutoff, is_upper
        self._count, self._histogram = 0, np.zeros(_BIN_COUNT, np.int64)

    def add(self, values: np.ndarray) -> None:
        self._count += self._count_tail(values)
        self._histogram += _compute_histogram(values)

    def compare(self) -> Json:
        validation = self._count_tail(self._validation_values), len(self._validation_values)
        return {"cutoff": self._cutoff} | compare_tails(*validation, self._count, int(self._histogram.sum()))

    def build_histograms(self) -> Json:
        return {"validation": _compute_histogram(self._validation_values).tolist(), "job": self._histogram.tolist()}

    def _count_tail(self, values: np.ndarray) -> int:
        return int((values >= self._cutoff if self._is_upper else values <= self._cutoff).sum())


def describe_drift(drift: Json) -> str:
    """Return the verdict of `drift`, a job's metric, as a sentence or two."""
    checks = {name: check for name, check in drift.items() if name != "drifted"}
    if not drift["drifted"]:
        return f"No drift from the validation rows (checked: {', '.join(checks)})."
    findings = []
    for name, check in checks.items():
        if check["drifted"] and name == "topics":
            changes = check["diagnostics"]["largest_changes"][: len(check["drifted_topics"]) or None]
            named = (f"{change['topic']} {_format_change(change)}" for change in changes[:_MAX_NAMED_TOPICS])
            findings.append(f"The mix of topics has changed: {', '.join(named)}.")
        elif check["drifted"]:
            findings.append(f"Rows with {describe_tail(name, check)}: {_format_change(check)}.")
    return " ".join(["Drift from the validation rows.", *findings])


def describe_abstention(abstention: Json) -> str:
    return (
        "For an accuracy of {promised_accuracy:g}, a topic needs a score of {min_score:g}. {coverage:.1%} of the rows "
        "have one ({validation_coverage:.1%} in validation)."
    ).format_map(abstention)


def describe_tail(name: str, check: Json) -> str:
    return f"a {name} of {check['cutoff']:.4g} or {'more' if name == 'novelty' else 'less'}"


def _format_change(change: Json) -> str:
    return f"{change['job']:.1%} (was {change['validation']:.1%})"


def _compute_histogram(values: np.ndarray) -> np.ndarray:
    return np.histogram(values, _BIN_COUNT, (0, 1))[0]
