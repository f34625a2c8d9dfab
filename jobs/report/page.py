"""Render a job's sections as one HTML page without network resources or scripts."""

import re
from collections.abc import Iterator
from datetime import timedelta

from jinja2 import Environment, PackageLoader, StrictUndefined

from sentmill.jobs.core.kind import JobKind, load_object
from sentmill.jobs.report.blocks import Section, Table, build_property_table, format_name, format_value
from sentmill.storage.ledger.schema import Job
from sentmill.storage.records import Json
from sentmill.storage.workspace import Workspace

# Mappings of metrics that the other sections show.
_EXCLUDED_METRIC_SUFFIXES = (
    "counts",
    "per_class",
    "diagnostics",
    "against",
    "_baseline",
    "accuracy_by_coverage",
    "drift",
    "abstention",
)
_TITLES = {"checks": "Agreement with fp32"}
_MAX_EVENTS = 30
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff]")


def render_page(workspace: Workspace, job: Job, kind: JobKind, summary: Json) -> str:
    """Return the report's HTML. `summary` is the job's `--json` description."""
    sections = [
        *(load_object(kind.report)(workspace, job, kind.load_spec_class()) if kind.report else ()),
        *_build_other_metric_sections(job.metrics),
        _build_run_section(summary),
        Section("Parameters", build_property_table(job.spec)),
    ]
    if events := [event for event in workspace.ledger.jobs.list_events(job.id) if event.notable]:
        rows = [(_format_duration(event.created_at - job.created_at), event.message) for event in events[-_MAX_EVENTS:]]
        note = f"The last {_MAX_EVENTS} notes. " if len(events) > _MAX_EVENTS else ""
        sections.append(
            Section("Log", Table(("After", "Note"), rows), f"{note}sentmill jobs logs {job.id} has it all.")
        )
    tiles: Json = _count_rows(kind, summary["rows"]) if job.rows_read else {}
    if "seconds" in summary["metrics"]:
        tiles["from start to end"] = _format_duration(summary["metrics"]["seconds"])
    environment = Environment(
        loader=PackageLoader("sentmill.jobs.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    environment.filters |= {"format_value": format_value, "format_tick": lambda value: f"{value:,.10g}"}
    environment.globals["get_block_kind"] = lambda block: type(block).__name__.lower()
    page = environment.get_template("page.html").render(job=summary, tiles=tiles, sections=sections)
    return _UNPRINTABLE.sub("\ufffd", page)


def _count_rows(kind: JobKind, rows: dict[str, int]) -> dict[str, int]:
    if kind.unit != "rows":
        return {str(kind.unit): rows["read"]}
    return {f"rows {kind.row_verb if name == 'scored' else name}": count for name, count in rows.items()}


def _build_other_metric_sections(metrics: Json) -> Iterator[Section]:
    for name, values in metrics.items():
        if isinstance(values, dict) and not name.endswith(_EXCLUDED_METRIC_SUFFIXES):
            table = build_property_table(
                {key: value for key, value in values.items() if key not in ("classes", "sha256")}
            )
            if table.rows:
                yield Section(_TITLES.get(name, format_name(name).capitalize()), table)


def _build_run_section(summary: Json) -> Section:
    ran_on = summary["ran_on"]
    values = {"inputs": "\n".join(summary["inputs"])} | {name: summary[name] for name in ("created_at", "finished_at")}
    values["mode"] = ran_on["mode"]
    for name, key in (("steps by worker", "workers"), ("shards by engine", "engines")):
        values[name] = "\n".join(f"{label}: {count:,}" for label, count in ran_on[key].items())
    return Section("Run", build_property_table(values))


def _format_duration(seconds: float) -> str:
    return str(timedelta(seconds=max(0, round(seconds))))
