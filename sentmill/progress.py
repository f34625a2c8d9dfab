"""Show a job's progress: a bar in a terminal or a notebook, and an occasional line in a log."""

import html
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from sentmill.formatting import sanitize_text
from sentmill.jobs.models.naming import format_model_name
from sentmill.jobs.registry import JOB_KINDS
from sentmill.storage.ledger.schema import Job, Step

if TYPE_CHECKING:
    from rich.progress import Progress

# A shorter job shows no bar, and so does not import rich.
_BAR_DELAY_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10
_NOTEBOOK_INTERVAL_SECONDS = 0.5


class ProgressDisplay:
    """Writes to stderr. `announce_job` enables a first line with the job's id. Notes are always written."""

    def __init__(self, show_progress: bool = True, announce_job: bool = True) -> None:
        self._show_progress, self._announce_job = show_progress, announce_job
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._bar: Progress | None = None
        self._updated_at = time.monotonic()
        self._first_samples: dict[str, tuple[float, float]] = {}

    def on_started(self, job: Job) -> None:
        if not (self._show_progress and self._announce_job):
            return
        plan, unit = job.plan, JOB_KINDS[job.kind].unit
        rows = f"{job.rows_read:,} {unit}" + (f" of {' and '.join(plan.text_columns)}" if plan.text_columns else "")
        if plan.label_column:
            rows += f" labeled by {plan.label_column}"
        clauses = [job.kind, unit and rows, f"with {format_model_name(job.model)}" if job.model else ""]
        self.on_note(f"Job {job.id}: {', '.join(filter(None, clauses))}")

    def on_staging(self, rows: int) -> None:
        if self._show_progress:
            self._show_status(f"Reading: {rows:,} rows")

    def on_progress(self, job: Job, running: Sequence[Step]) -> None:
        if not self._show_progress:
            return
        done = job.rows_done + sum(step.rows * step.progress.fraction for step in running)
        total, unit, suffix = job.rows_read, "rows", ""
        if training := next((step.progress for step in running if step.progress.steps), None):
            done, total, unit, suffix = training.step, training.steps, "steps", f", loss {training.loss}"
        if not 0 < done < total:
            self._show_status("; ".join(map(_describe_step, running)) or job.state.capitalize())
            return
        start_time, start_count = self._first_samples.setdefault(unit, (time.monotonic(), done))
        if (rate := (done - start_count) / max(time.monotonic() - start_time, 1e-9)) > 0:
            remaining = timedelta(seconds=round((total - done) / rate))
            suffix = f", {rate:,.{0 if rate > 50 else 1}f} {unit}/s, {remaining} left{suffix}"
        self._show_status(f"{done:,.0f} of {total:,} {unit}{suffix}", done / total)

    def on_note(self, message: str) -> None:
        text = sanitize_text(message)
        if self._bar:
            self._bar.console.print(text, markup=False, emoji=False, highlight=False, soft_wrap=True)
        elif sys.stderr is not None:
            print(text, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()

    def _show_status(self, text: str, fraction: float | None = None) -> None:
        if self._is_terminal and time.monotonic() - self._updated_at > _BAR_DELAY_SECONDS:
            bar = self._bar = self._bar or _create_bar()
            bar.update(bar.task_ids[0], description=text, completed=fraction, total=None if fraction is None else 1)
            bar.start()
        elif time.monotonic() - self._updated_at > _LOG_INTERVAL_SECONDS:
            self._updated_at = time.monotonic()
            self.on_note(text)


class NotebookProgressDisplay(ProgressDisplay):
    """Updates one HTML output of the cell. rich's own notebook display would need ipywidgets."""

    _handle: Any = None

    def close(self) -> None:
        if self._handle:
            self._handle.update({"text/html": "", "text/plain": ""}, raw=True)

    def _show_status(self, text: str, fraction: float | None = None) -> None:
        from IPython.display import display

        if time.monotonic() - self._updated_at < _NOTEBOOK_INTERVAL_SECONDS:
            return
        self._updated_at = time.monotonic()
        value = "" if fraction is None else f' value="{fraction:.3f}"'
        bundle = {"text/html": f"<progress{value}></progress> {html.escape(text)}", "text/plain": text}
        if self._handle:
            self._handle.update(bundle, raw=True)
        else:
            self._handle = display(bundle, raw=True, display_id=True)


def _create_bar() -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    # Redirection would replace sys.stdout and sys.stderr for the whole process.
    bar = Progress(
        BarColumn(bar_width=24),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True, force_jupyter=False),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=None)
    return bar


def _describe_step(step: Step) -> str:
    fraction = step.progress.fraction
    return f"Step {step.label}: {f'{fraction:.0%} done' if 0 < fraction < 1 else 'running'}"


@contextmanager
def open_progress(show_progress: bool, announce_job: bool = True) -> Iterator[ProgressDisplay]:
    from rich.console import Console

    display_type = NotebookProgressDisplay if Console().is_jupyter else ProgressDisplay
    with closing(display_type(show_progress, announce_job)) as display:
        yield display
