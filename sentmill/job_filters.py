"""Select the jobs that `jobs list` shows."""

import re
import time
from collections.abc import Collection, Sequence
from datetime import datetime, timedelta

from sentmill.storage.errors import InputError
from sentmill.storage.ledger.listing import list_job_summaries
from sentmill.storage.ledger.schema import INTERRUPTED, UNFINISHED, Job, JobState
from sentmill.storage.workspace import Workspace
from sentmill.workers.client.status import get_job_state

_DEFAULT_LIMIT = 50
_SECONDS_BY_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_DURATION = re.compile(r"(\d+(?:\.\d+)?)([smhdw])")


def select_jobs(
    workspace: Workspace,
    live_runner_ids: Collection[str],
    limit: int | None,
    states: Sequence[str] | None,
    since: str | timedelta | datetime | None,
) -> Sequence[Job]:
    """Return summaries of the matching jobs, newest first. An item of `states` may be a comma-separated list."""
    if limit is None:
        limit = 0 if states or since is not None else _DEFAULT_LIMIT
    if limit < 0:
        raise InputError(f"`limit` cannot be {limit}. Pass a positive number, or 0 for all jobs.")
    selected_states = {state.strip() for item in states or () for state in item.split(",")}
    if unknown := selected_states - {*JobState, INTERRUPTED}:
        raise InputError(f"--state cannot be {min(unknown)!r}. Choose from {', '.join(JobState)}, {INTERRUPTED}.")
    database, max_age_seconds = workspace.ledger.database, None if since is None else _parse_age(since)
    if selected_states.isdisjoint((*UNFINISHED, INTERRUPTED)):
        return list_job_summaries(database, limit or None, selected_states, max_age_seconds)
    candidates = list_job_summaries(database, None, {*selected_states, *UNFINISHED}, max_age_seconds)
    return [job for job in candidates if get_job_state(job, live_runner_ids) in selected_states][: limit or None]


def _parse_age(since: str | timedelta | datetime) -> float:
    """Return the seconds from `since` until now. A time without a zone is local."""
    if isinstance(since, timedelta):
        return since.total_seconds()
    if match := _DURATION.fullmatch(str(since)):
        return float(match[1]) * _SECONDS_BY_UNIT[match[2]]
    try:
        return time.time() - datetime.fromisoformat(str(since)).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"--since cannot be {since!r}. Pass a duration such as 30m, 12h or 7d, or a time such as 2026-03-01T18:00."
        ) from None
