"""The sections of a job that trains or evaluates. Each appears if the job has recorded what it needs."""

import math
from collections.abc import Iterator

from sentmill.jobs.metrics.coverage_notes import describe_thresholds
from sentmill.jobs.metrics.notes import describe_coverage, select_scalar_metrics
from sentmill.jobs.report.blocks import Bars, Section, Table, format_name
from sentmill.jobs.report.charts import Axis, Matrix, Plot
from sentmill.storage.ledger.schema import Job
from sentmill.storage.records import Json
from sentmill.storage.workspace import Workspace

_MAX_CONFUSIONS = 10


def build_training_sections(workspace: Workspace, job: Job, spec_class: object) -> Iterator[Section]:
    metrics = job.metrics
    yield from _build_metric_sections(metrics, "On the validation rows.")
    yield from _build_curve_sections(metrics.get("history", []), metrics.get("training", {}).get("best_epoch"))
    yield from _build_diagnostic_sections(metrics)
    if classes := metrics.get("data", {}).get("classes"):
        yield Section("Training labels", Bars(classes, sum(classes.values())))


def build_evaluation_sections(workspace: Workspace, job: Job, spec_class: object) -> Iterator[Section]:
    yield from _build_metric_sections(job.metrics)
    yield from _build_diagnostic_sections(job.metrics)


def _build_diagnostic_sections(metrics: Json) -> Iterator[Section]:
    diagnostics = metrics.get("diagnostics", {})
    if curve := diagnostics.get("pr_curve"):
        plot = Plot(
            "lines", Axis.from_values("recall", [0, 1]), Axis.from_values("precision", [0, 1]), {"precision": curve}
        )
        yield Section("Precision and recall", plot, "At every threshold.")
    if coverage := metrics.get("accuracy_by_coverage"):
        yield from _build_coverage_sections(coverage)
    if points := diagnostics.get("scatter"):
        scale = [value for point in points for value in point]
        plot = Plot("dots", Axis.from_values("true", scale), Axis.from_values("predicted", scale), {"rows": points})
        yield Section("Predicted against true", plot, f"{len(points):,} rows. A perfect model's lie on the line.")
    if (confusion := diagnostics.get("confusion")) and confusion["cells"]:
        yield from _build_confusion_sections(Matrix(confusion["labels"], confusion["cells"]))
    if mistakes := diagnostics.get("mistakes"):
        yield _build_mistakes_section(mistakes)
    if per_class := metrics.get("per_class"):
        columns = ("precision", "recall", "f1", "rows")
        by_f1 = sorted(per_class.items(), key=lambda item: item[1]["f1"])
        rows = [(name, *(values[column] for column in columns)) for name, values in by_f1]
        yield Section("Classes", Table(("Class", *map(str.capitalize, columns)), rows), "The weakest first.")


def build_coverage_plot(curve: list[list[float]], title: str) -> Plot:
    accuracies = Axis.from_values(title, [1, *(accuracy for _, accuracy in curve)])
    return Plot("lines", Axis.from_values("fraction of rows with a topic", [0, 1]), accuracies, {title: curve})


def _build_coverage_sections(coverage: Json) -> Iterator[Section]:
    note = "The least confident rows are left without a topic first."
    yield Section("Accuracy against coverage", build_coverage_plot(coverage["diagnostics"]["curve"], "accuracy"), note)
    if promises := coverage["promises"]:
        rows = [(name, str(row["min_score"]), row["coverage"], row["accuracy"]) for name, row in promises.items()]
        table = Table(("Promised accuracy", "Minimum score", "Coverage", "Measured accuracy"), rows)
        yield Section("Thresholds", table, describe_thresholds(coverage))


def _build_metric_sections(metrics: Json, note: str = "") -> Iterator[Section]:
    variants = {"This model": metrics} | {
        format_name(name).capitalize(): variant for name, variant in metrics.items() if name.endswith("_baseline")
    }
    if against := metrics.get("against"):
        variants[against["model"]] = against
        if "fixed" in against:
            note = f"Against {against['model']}: {against['fixed']:,} rows fixed, {against['broken']:,} broken."
        for name, interval in against.items():
            if (metric := name.removesuffix("_interval")) != name:
                difference, (low, high) = against[f"{metric}_difference"], interval
                note += f" Difference in {metric}: {difference:+.4f} (95% interval {low:+.4f} to {high:+.4f})."
    names = select_scalar_metrics(metrics)
    if rows := [(format_name(name), *(variant.get(name) for variant in variants.values())) for name in names]:
        yield Section(
            "Quality", Table(("Measure", *variants), rows), " ".join([note, *describe_coverage(metrics)]).strip()
        )


def _build_curve_sections(history: list[Json], best_epoch: int | None) -> Iterator[Section]:
    names = dict.fromkeys(name for entry in history for name in entry if name != "epoch")
    groups = {
        "Loss": [name for name in names if name.endswith("loss")],
        "Validation": [name for name in names if name.startswith("valid_") and not name.endswith(("loss", "mse"))],
        "Squared error": [name for name in names if name.endswith("mse")],  # On a scale of its own.
    }
    for title, group in groups.items():
        series = {
            "training loss" if name == "loss" else format_name(name).replace("valid ", "validation "): [
                (entry["epoch"], entry[name]) for entry in history if math.isfinite(entry.get(name, math.nan))
            ]
            for name in group
        }
        if values := [value for points in series.values() for _, value in points]:
            epochs = Axis.from_values("epoch", (entry["epoch"] for entry in history), integer_ticks=True)
            plot = Plot("lines", epochs, Axis.from_values("loss" if title == "Loss" else "", values), series)
            yield Section(title, plot, f"The model is that of epoch {best_epoch}." if best_epoch else "")


def _build_confusion_sections(matrix: Matrix) -> Iterator[Section]:
    yield Section("Confusion matrix", matrix, "The darker a cell, the larger its fraction of the true label's rows.")
    confusions = sorted((cell for cell in matrix.cells if cell[0] != cell[1]), key=lambda cell: -cell[2])
    if len(confusions) > _MAX_CONFUSIONS:
        rows = [
            (matrix.labels[true], matrix.labels[predicted], count)
            for true, predicted, count in confusions[:_MAX_CONFUSIONS]
        ]
        yield Section("Most frequent confusions", Table(("True", "Predicted", "Rows"), rows))


def _build_mistakes_section(mistakes: list[Json]) -> Section:
    texts = ["Text"] if len(mistakes[0]["texts"]) == 1 else ["First text", "Second text"]
    has_confidence = mistakes[0].get("confidence") is not None
    keys = ["true", "predicted", *(["confidence"] if has_confidence else [])]
    rows = [(*mistake["texts"], *(mistake[key] for key in keys)) for mistake in mistakes]
    title = "Most confident mistakes" if has_confidence else "Largest mistakes"
    return Section(title, Table((*texts, *map(str.capitalize, keys)), rows), "Check their labels too.")
