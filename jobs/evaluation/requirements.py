"""The conditions of `evaluate --require`: parsed at submission, and checked against the job's metrics."""

import math
import operator
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from sentmill.jobs.metrics.ranking import RANKING_METRICS
from sentmill.storage.errors import InputError
from sentmill.storage.records import Json

_OPERATORS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*(.+?)\s*(>=|<=|>|<)\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(%?)\s*", re.IGNORECASE)
_CLASS_METRIC = re.compile(r"(precision|recall|f1):\s*(.+)", re.IGNORECASE)
_NAME = re.compile(r"(.+?)(_difference)?(?:_(low|high))?")
_SYNONYMS = {"ndcg@10": "ndcg_at_10", "p@1": "precision_at_1"}

_LABEL_METRICS = ("accuracy", "precision", "recall", "f1", "macro_f1", "micro_f1", "calibration_error")
_METRICS_BY_TASK = {
    "topics": _LABEL_METRICS,
    "multi-label topics": (*_LABEL_METRICS, "average_precision"),
    "relevance": (*_LABEL_METRICS, "average_precision", *RANKING_METRICS),
    "relatedness": ("pearson", "spearman", "mse"),
}
_DIFFERENCES_WITH_INTERVAL = ("accuracy", "f1", "pearson", *RANKING_METRICS)
_ROW_COUNT = "measured_rows"


@dataclass(frozen=True)
class Requirement:
    text: str
    metric: str
    operator: str
    limit: float
    # The class, for a per-class metric.
    label: str | None = None
    # Whether the value is the difference from the --against model.
    is_difference: bool = False
    # "low" or "high", for a bound of the value's 95% interval.
    bound: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (condition := _CONDITION.fullmatch(text)):
            raise InputError(
                f"--require cannot be {text!r}: give a metric, one of >=, >, <= and <, and a number. "
                "Quote it, as in --require 'accuracy>=0.9', or the shell reads > as a redirection."
            )
        name, symbol, number, percent = condition.groups()
        limit = float(f"{float(number) / 100:.12g}") if percent else float(number)
        if class_metric := _CLASS_METRIC.fullmatch(name):
            return cls(text.strip(), class_metric[1].lower(), symbol, limit, class_metric[2])
        parts = _NAME.fullmatch(name.lower())
        assert parts
        return cls(text.strip(), _SYNONYMS.get(parts[1], parts[1]), symbol, limit, None, bool(parts[2]), parts[3])

    def validate(self, task: str, is_multi_label: bool, has_baseline: bool) -> None:
        """Raise `InputError` unless an evaluation of `task` reports the value, and `limit` is in its range."""
        task = "multi-label topics" if task == "topics" and is_multi_label else task
        names = (*_METRICS_BY_TASK[task], *(() if self.is_difference else (_ROW_COUNT,)))
        bounded_names = _DIFFERENCES_WITH_INTERVAL if self.is_difference else RANKING_METRICS
        if self.metric not in names:
            problem = f"a {task} model has no metric {self.metric!r}. Choose from {', '.join(names)}"
        elif self.is_difference and not has_baseline:
            problem = "a difference needs another model. Pass --against"
        elif self.bound and self.metric not in bounded_names:
            problem = f"{self.metric} has no interval. Remove _{self.bound}"
        elif abs(self.limit) > 1 and self.metric not in ("mse", _ROW_COUNT):
            problem = f"{self.metric} is a fraction. Write the limit as 0.9 or 90%"
        else:
            return
        raise InputError(f"--require cannot be {self.text!r}: {problem}.")

    def validate_label(self, labels: Collection[str]) -> None:
        if self.label is not None and self.label not in labels:
            raise InputError(
                f"--require cannot be {self.text!r}: no row has the label {self.label!r}. "
                f"Use the model's spelling of a label, such as {min(labels, default='')!r}."
            )

    def check(self, metrics: Json) -> Json:
        """Return the entry of `metrics.requirements`. A value that was not measured does not meet the requirement."""
        value = self._get_value(metrics)
        is_met = value is not None and math.isfinite(value) and _OPERATORS[self.operator](value, self.limit)
        return {"requirement": self.text, "value": value, "is_met": is_met}

    def _get_value(self, metrics: Json) -> float | None:
        if self.label is not None:
            return metrics["per_class"].get(self.label, {}).get(self.metric)
        against = metrics.get("against", {})
        if self.bound:
            interval = (
                against.get(f"{self.metric}_interval")
                if self.is_difference
                else metrics.get("intervals", {}).get(self.metric)
            )
            return interval and interval[self.bound == "high"]
        if not self.is_difference:
            return metrics.get(self.metric)
        if self.metric not in metrics or self.metric not in against:
            return None
        return against.get(f"{self.metric}_difference", round(metrics[self.metric] - against[self.metric], 6))
