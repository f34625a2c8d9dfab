"""Each edited word before and after, for the report page and the terminal."""

from collections.abc import Iterator

from sentmill.jobs.report.blocks import Section, Table
from sentmill.storage.ledger.schema import Job
from sentmill.storage.records import Json
from sentmill.storage.workspace import Workspace

_MAX_PRINTED_EDITS = 50


def build_surgery_sections(workspace: Workspace, job: Job, spec_class: object) -> Iterator[Section]:
    metrics = job.metrics
    if not (edits := metrics.get("edits")):
        return
    total = metrics.get("surgery", {}).get("edits", len(edits))
    note = "Each word's nearest tokens, with their cosines."
    if total > len(edits):
        note += f" These are the first {len(edits):,} of {total:,} edits; the model's surgery.json has them all."
    rows = [
        (edit["word"], _format_change(edit), _format_neighbors(edit["before"]), _format_neighbors(edit["after"]))
        for edit in edits
    ]
    yield Section("Before and after", Table(("Word", "Edit", "Before", "After"), rows), note)
    if fitted := [(edit["word"], edit["fit"]["before"], edit["fit"]["after"]) for edit in edits if edit.get("fit")]:
        note = "The mean cosine between held-out sentences that use the word and the same with its meaning."
        yield Section("Fit", Table(("Word", "Before", "After"), fitted), note)
    if side_effects := [(edit["word"], text) for edit in edits for text in edit.get("touches", [])]:
        yield Section("What else changes", Table(("Word", "Effect"), side_effects))


def _format_change(edit: Json) -> str:
    sources = ", ".join(f"{source} ({weight:.2g})" for source, weight in edit["sources"].items())
    lines = [f"{edit['action']} ({edit['position']})", sources and f"from {sources}"]
    return "\n".join(filter(None, [*lines, f"was read as {' '.join(edit['pieces'])}"]))


def _format_neighbors(neighbors: list[Json]) -> str:
    return "\n".join(f"{neighbor['cosine']:.2f}  {neighbor['token']}" for neighbor in neighbors)


def format_edits(metrics: Json) -> str:
    lines, counts = [], metrics["surgery"]
    for edit in metrics["edits"][:_MAX_PRINTED_EDITS]:
        pieces = f", was read as {' '.join(edit['pieces'])}" if edit["action"] == "added" else ""
        lines.append(f"{edit['word']}: {edit['action']}{pieces}")
        for phase in ("before", "after"):
            neighbors = ", ".join(f"{neighbor['token']} {neighbor['cosine']:.2f}" for neighbor in edit[phase])
            lines.append(f"  {phase + ':':7} {neighbors or 'no vector'}")
        if fit := edit.get("fit"):
            lines.append(f"  fitted: similarity to its meaning rose from {fit['before']:.3f} to {fit['after']:.3f}")
        lines += [f"  {side_effect}" for side_effect in edit["touches"]]
    if (omitted_count := counts["edits"] - _MAX_PRINTED_EDITS) > 0:
        lines.append(f"... and {omitted_count:,} more, in the surgery.json that `models export` writes.")
    lines.append(f"\n{counts['added']:,} added, {counts['replaced']:,} replaced, {counts['rows_after']:,} rows in all.")
    return "\n".join(lines)
