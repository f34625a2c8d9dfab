"""A topics job's sections: the drift check and the result of `--accuracy`, then those of every scoring job."""

from collections.abc import Iterator

from sentmill.jobs.kinds.topics.drift_check import describe_abstention, describe_drift, describe_tail
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.report.blocks import Section, Table
from sentmill.jobs.report.charts import Axis, Plot
from sentmill.jobs.report.scoring import build_scoring_sections
from sentmill.jobs.report.training import build_coverage_plot
from sentmill.storage.ledger.schema import Job
from sentmill.storage.records import Json
from sentmill.storage.workspace import Workspace


def build_topic_sections(workspace: Workspace, job: Job, spec_class: type[TopicsSpec]) -> Iterator[Section]:
    charts = job.metrics.get("diagnostics", {})
    if drift := job.metrics.get("drift"):
        yield Section("Drift", _build_drift_table(drift), describe_drift(drift), is_alert=drift["drifted"])
    for name in ("confidence", "novelty"):
        if name in charts:
            yield Section(f"{name.capitalize()} against validation", _build_histogram_plot(name, charts[name]))
    if abstention := job.metrics.get("abstention"):
        plot = build_coverage_plot(charts["promised_curve"], "promised accuracy")
        yield Section("Accuracy against coverage", plot, describe_abstention(abstention))
    yield from build_scoring_sections(workspace, job, spec_class)


def _build_drift_table(drift: Json) -> Table:
    checks = [(describe_tail(name, drift[name]), drift[name]) for name in ("confidence", "novelty") if name in drift]
    changes = drift["topics"]["diagnostics"]["largest_changes"] if "topics" in drift else []
    checks += [(f"topic: {change['topic']}", change) for change in changes]
    rows = [
        (name, f"{check['validation']:.1%}", f"{check['job']:.1%}", "drifted" if check["drifted"] else "")
        for name, check in checks
    ]
    return Table(("Rows with", "Validation", "This job", "Verdict"), rows)


def _build_histogram_plot(title: str, histograms: Json) -> Plot:
    series = {
        label: [((index + 0.5) / len(counts), count / sum(counts)) for index, count in enumerate(counts)]
        for label, counts in (("validation", histograms["validation"]), ("this job", histograms["job"]))
    }
    fractions = Axis.from_values("fraction of rows", [0, *(y for points in series.values() for _, y in points)])
    return Plot("lines", Axis.from_values(title, [0, 1]), fractions, series)
