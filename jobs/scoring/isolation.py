"""Find the rows that crash or hang the child process, so that the job can reject them."""

from msgspec.structs import replace

from sentmill.jobs.core.progress import ChildCrashError, Event, RowStarted
from sentmill.jobs.core.workflow import StepContext
from sentmill.jobs.scoring.payloads import TRY_ROWS, ScoringPlan, ScoringRequest
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.payloads import StepOutput

ScoringContext = StepContext[ScoringSpec, ScoringPlan]
# With more than this in one step, the rows are unlikely to be the cause.
_MAX_FATAL_ROWS = 20


def isolate_fatal_rows(context: ScoringContext, request: ScoringRequest) -> None:
    """Score the rows of `request.file_name` one at a time, and add the fatal ones to `request.fatal_rows`.

    A row is fatal only if it also crashes a second, new child that has just scored a control text.
    """
    file = request.file_name
    fatal = request.fatal_rows[file]
    start = 0
    while crash := _find_first_crash(context, request, start, None):
        row, _ = crash
        if repeated_crash := _find_first_crash(context, request, row, row + 1):
            if len(fatal) >= _MAX_FATAL_ROWS:
                raise repeated_crash[1]
            fatal[str(row)] = f"scoring this row crashes the child process: {repeated_crash[1]}"
            note = f"{context.step.label}: row {row + 1:,} of the {file} is left out, as {fatal[str(row)]}."
            context.record(note, output=StepOutput(fatal_rows={file: fatal}))
        start = row + 1


def _find_first_crash(
    context: ScoringContext, request: ScoringRequest, start: int, stop: int | None
) -> tuple[int, ChildCrashError] | None:
    row_events: list[Event] = []
    try:
        context.executor.call_child(TRY_ROWS, replace(request, start=start, stop=stop), row_events.append)
    except ChildCrashError as crash:
        if not (row_events and isinstance(last_event := row_events[-1], RowStarted)):
            raise
        return last_event.index, crash
    return None
