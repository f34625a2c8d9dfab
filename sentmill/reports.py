"""Build the job descriptions that `--json` and `jobs show` print."""

from collections import Counter
from collections.abc import Collection

from sentmill.formatting import format_timestamp
from sentmill.jobs.models.naming import format_model_name
from sentmill.storage.ledger.schema import UNFINISHED, Job, StepState
from sentmill.storage.liveness import find_live_runner_ids
from sentmill.storage.records import Json, to_json
from sentmill.storage.workspace import Workspace
from sentmill.workers.client.status import get_blocking_reason, get_job_state, list_upstream_job_ids


def build_job_summary(job: Job, live_runner_ids: Collection[str]) -> Json:
    path, model = job.destination and job.destination.path, job.plan.registered_model
    return {
        "id": job.id,
        "kind": job.kind,
        "state": get_job_state(job, live_runner_ids),
        "model": format_model_name(job.model),
        "rows": {"read": job.rows_read} | to_json(job.counts),
        "target": path or model or job.model_name,
        "outputs": [path] if job.delivered else [model] if model else [],
        "error": job.error,
        "created_at": format_timestamp(job.created_at),
        "finished_at": format_timestamp(job.finished_at),
    }


def build_job_report(workspace: Workspace, job: Job) -> Json:
    steps = workspace.ledger.steps.list_for_job(job.id)
    done_steps = [step for step in steps if step.state == StepState.DONE]
    hint = get_blocking_reason(workspace, job)
    if steps and len(done_steps) == len(steps) and job.destination and not job.delivered:
        hint = f"The output is not in place yet: run `sentmill jobs fetch {job.id}`."
    metrics = {name: value for name, value in job.metrics.items() if name != "counts"}
    if job.state not in UNFINISHED and job.finished_at:
        metrics["seconds"] = round(job.finished_at - job.created_at, 3)
    return build_job_summary(job, find_live_runner_ids(workspace)) | {
        "key": job.key,
        "priority": job.priority,
        "after": job.after_job_ids,
        "advice": hint,
        "waits_for": list_upstream_job_ids(job),
        "inputs": [job.sources.urls.get(path, path) for path in job.sources.tables],
        "ran_on": {
            "mode": "cluster" if job.on_cluster else "embedded",
            "workers": Counter(step.worker_label for step in done_steps),
            "engines": Counter(step.output.engine for step in done_steps if step.output.engine),
        },
        "steps": {"done": len(done_steps), "total": len(steps)},
        "metrics": metrics,
        "parameters": job.spec,
    }
