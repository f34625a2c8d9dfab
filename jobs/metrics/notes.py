"""Metrics as text, for the terminal and the report page."""

from collections.abc import Sequence

from sentmill.jobs.core.formatting import format_table
from sentmill.jobs.metrics.coverage_notes import format_coverage
from sentmill.storage.payloads import RowCounts
from sentmill.storage.records import Json, to_json

_MAX_LISTED_LABELS = 8
_BASELINE_TITLES = {"majority_baseline": "MAJORITY CLASS", "mean_baseline": "MEAN RATING"}


def describe_coverage(metrics: Json) -> list[str]:
    notes = [describe_overlap(metrics)] if metrics.get("overlap_rows") else []
    classes = (
        name for variant in (metrics, metrics.get("against", {})) for name in variant.get("classes_without_rows", [])
    )
    if excluded := sorted(set(classes)):
        notes.append(f"The means over classes exclude those without a row: {format_labels(excluded)}.")
    if intervals := metrics.get("intervals"):
        bounds = ", ".join(f"{name} {low:.4f} to {high:.4f}" for name, (low, high) in intervals.items())
        notes.append(f"The ranking metrics cover {metrics['queries']:,} queries. 95% intervals: {bounds}.")
    return notes + [f"{describe_requirement(entry)}." for entry in metrics.get("requirements", [])]


def describe_requirement(entry: Json) -> str:
    value = "not measured on these rows" if entry["value"] is None else f"the value is {entry['value']:g}"
    return f"Requirement {entry['requirement']} is {'met' if entry['is_met'] else 'not met'}: {value}"


def describe_overlap(metrics: Json) -> str:
    subject = "One of the models" if "against" in metrics else "The model"
    overlap_count, measured_count = metrics["overlap_rows"], metrics["measured_rows"]
    if metrics["all_rows_overlap"]:
        return (
            f"Warning: {subject.lower()} was trained or validated on all {overlap_count:,} rows. "
            "These metrics are for training rows, and overestimate its quality."
        )
    return (
        f"{subject} was trained or validated on {overlap_count:,} rows, which are left out. "
        f"The metrics are for the other {measured_count:,}."
    )


def format_labels(labels: Sequence[str]) -> str:
    return ", ".join(labels[:_MAX_LISTED_LABELS]) + (", ..." if len(labels) > _MAX_LISTED_LABELS else "")


def format_metrics(metrics: Json) -> str:
    """Return a table of each metric with its baselines, then the per-class metrics."""
    baselines = {title: metrics[name] for name, title in _BASELINE_TITLES.items() if name in metrics}
    if against := metrics.get("against"):
        baselines[against["model"]] = against
    metric_names = select_scalar_metrics(metrics)
    variants = [metrics, *baselines.values()]
    rows = (
        [name, *(f"{variant[name]:.4f}" if name in variant else "" for variant in variants)] for name in metric_names
    )
    lines = [format_table(["METRIC", "THIS MODEL", *baselines], rows)]
    if "per_class" in metrics:
        class_rows = [
            [name, *(f"{scores[metric]:.3f}" for metric in ("precision", "recall", "f1")), f"{scores['rows']:,}"]
            for name, scores in metrics["per_class"].items()
        ]
        lines += ["", format_table(["CLASS", "PRECISION", "RECALL", "F1", "ROWS"], class_rows)]
    if against:
        changes = f" {against['fixed']:,} rows fixed, {against['broken']:,} broken." if "fixed" in against else ""
        lines.append(f"\nAgainst {against['model']}:{changes}")
        for name in (name for name in metric_names if f"{name}_interval" in against):
            low, high = against[f"{name}_interval"]
            lines.append(f"{name}: {against[f'{name}_difference']:+.4f} (95% interval {low:+.4f} to {high:+.4f})")
    return "\n\n".join(["\n".join(lines), *format_coverage(metrics), *describe_coverage(metrics)])


def select_scalar_metrics(metrics: Json) -> list[str]:
    return [name for name, value in metrics.items() if isinstance(value, float)]


def format_scoring_summary(counts: RowCounts, metrics: Json, duration: str) -> str:
    engines = " and ".join(sorted({check["engine"] for check in metrics["checks"].values()}))
    engines += f" and a draft ({metrics['drafted_fraction']:.0%} of the rows)" if "drafted_fraction" in metrics else ""
    return f"{', '.join(f'{count:,} {name}' for name, count in to_json(counts).items())}, by {engines} in {duration}"
