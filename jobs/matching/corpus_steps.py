"""The steps that embed the corpus, and the reuse of earlier jobs' vectors and index.

A reused file is copied, so that removing the earlier job does not affect this one.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from msgspec import structs
from sqlalchemy import inspect

from sentmill.jobs.core.workflow import StepContext
from sentmill.jobs.matching.payloads import CORPUS, INDEX, MatchPlan
from sentmill.jobs.matching.spec import MatchSpec
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.reuse.parameters import describe_models, describe_parameters
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.ledger.schema import Job, Step, StepState
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.payloads import Artifact, RowCounts, StepOutput

MatchContext = StepContext[MatchSpec, MatchPlan]
RunStep = Callable[[ScoringContext], StepOutcome]
RecordT = TypeVar("RecordT", Job, Step)

CORPUS_SAMPLE = "corpus_sample"
# Increase this when the terms, their weights or the index's arrays change.
_INDEX_VERSION = 2
# The file is damaged, was removed with its job, or is private to another user of a shared store.
_UNAVAILABLE_ERRORS = (DamagedFileError, FileNotFoundError, PermissionError)


def prepare_corpus(context: MatchContext, run_scoring_step: RunStep) -> StepOutcome:
    """Find the stored vectors of equal shards. If any shard has none, choose the precision."""
    job, plan = context.job, context.plan
    parameters = describe_parameters(job, context.spec.build_corpus_spec(), None)
    plan.vector_key = _compute_key(describe_models(job)["model"], parameters)
    inputs = {str(step.position): step.input["shard"].xxh3_128 for step in _list_steps(context, job, CORPUS, None)}
    for step in _iterate_earlier_steps(context, "vector_key", CORPUS):
        if step.output.result and inputs.get(position := str(step.position)) == step.input["shard"].xxh3_128:
            plan.earlier_results.setdefault(position, step.output.result)
        if len(plan.earlier_results) == len(inputs):
            return StepOutcome("found stored vectors for the whole corpus.", plan=plan)
    return replace(_run_on_corpus(context, "prepare", run_scoring_step), plan=plan)


def embed_corpus_shard(context: MatchContext, run_scoring_step: RunStep) -> StepOutcome:
    if earlier_result := context.plan.earlier_results.get(str(context.step.position)):
        with suppress(*_UNAVAILABLE_ERRORS):
            context.workspace.store.copy_to_path(earlier_result, path := context.scratch / "earlier")
            result = context.workspace.store.move_in(path, context.build_key("results", ".arrow"))
            return StepOutcome("reused the stored vectors.", StepOutput(result=result))
    outcome = _run_on_corpus(context, "shard", run_scoring_step)
    outcome.output.counts = RowCounts()  # The job's counts are those of its queries.
    return outcome


def fetch_earlier_index(context: MatchContext) -> Path | None:
    """Set the plan's `index_key`, and return a copy of an index with that key."""
    results = [step.output.result for step in _list_steps(context, context.job, CORPUS)]
    digests = [result.xxh3_128 for result in results if result]
    text_fields = context.plan.corpus.text_fields
    context.plan.index_key = _compute_key(
        _INDEX_VERSION, context.spec.method, context.plan.vector_key, text_fields, digests
    )
    for step in _iterate_earlier_steps(context, "index_key", INDEX):
        with suppress(*_UNAVAILABLE_ERRORS):
            context.workspace.store.copy_to_path(
                step.output.result or Artifact(""), path := context.scratch / "earlier"
            )
            return path
    return None


def count_reused_rows(context: MatchContext) -> int:
    steps = _list_steps(context, context.job, CORPUS)
    row_counts = zip(steps, context.plan.corpus_row_counts, strict=True)
    return sum(row_count for step, row_count in row_counts if step.output.engine is None)


def _run_on_corpus(context: MatchContext, step_name: str, run_scoring_step: RunStep) -> StepOutcome:
    """Run a scoring step as if the corpus were the job's input, with its own agreement check."""
    plan, checks = context.plan, {"checks": context.job.metrics.get("corpus_checks", {})}
    corpus_context: StepContext[Any, Any] = replace(
        context,
        job=_copy_record(context.job, rows_read=sum(plan.corpus_row_counts), metrics=checks),
        step=_copy_record(context.step, name=step_name),
    )
    corpus_plan = structs.replace(plan.corpus, files={"sample": plan.files[CORPUS_SAMPLE]}, models=plan.models)
    outcome = run_scoring_step(replace(corpus_context, spec=context.spec.build_corpus_spec(), plan=corpus_plan))
    plan.corpus.fatal_in_sample = corpus_plan.fatal_in_sample
    return replace(outcome, plan=None, metrics={"corpus_checks": outcome.metrics["checks"]})


def _copy_record(record: RecordT, **changes: Any) -> RecordT:
    """Return a copy that belongs to no session."""
    values = {column.key: getattr(record, column.key) for column in inspect(type(record)).column_attrs}
    return type(record)(**values | changes)


def _iterate_earlier_steps(context: MatchContext, key_name: str, step_name: str) -> Iterator[Step]:
    """Yield the finished `step_name` steps of the jobs whose plans have the same `key_name`, newest job first."""
    for job in context.workspace.ledger.jobs.list_newest():
        if job.id != context.job.id and job.plan_json.get(key_name) == getattr(context.plan, key_name):
            yield from _list_steps(context, job, step_name)


def _list_steps(context: MatchContext, job: Job, name: str, state: StepState | None = StepState.DONE) -> list[Step]:
    return [step for step in context.workspace.ledger.steps.list_for_job(job.id, state) if step.name == name]


def _compute_key(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
