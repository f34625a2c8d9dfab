"""The metrics of accuracy against coverage as text."""

from sentmill.jobs.core.formatting import format_table
from sentmill.storage.records import Json


def format_coverage(metrics: Json) -> list[str]:
    """Return the table of thresholds with its note, or nothing if `metrics` have none."""
    if not (promises := metrics.get("accuracy_by_coverage", {}).get("promises")):
        return []
    rows = (
        [name, row["min_score"], f"{row['coverage']:.4f}", f"{row['accuracy']:.4f}"] for name, row in promises.items()
    )
    table = format_table(["PROMISED ACCURACY", "MIN SCORE", "COVERAGE", "MEASURED ACCURACY"], rows)
    return [f"{table}\n{describe_thresholds(metrics['accuracy_by_coverage'])}"]


def describe_thresholds(coverage: Json) -> str:
    if coverage["thresholds_from"] == "model":
        return "These are the model's own thresholds, which --accuracy applies."
    return "The thresholds are fitted on these rows. To score with one, pass it as --min-score."
