"""A matching job: embed the corpus, then the queries; index the corpus; search in parallel steps; merge."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from msgspec.structs import asdict

from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext
from sentmill.jobs.corpus.payloads import CorpusRequest, Stage
from sentmill.jobs.corpus.results import OutputTable
from sentmill.jobs.corpus.stored import StoredResults
from sentmill.jobs.corpus.workflow import CorpusWorkflow
from sentmill.jobs.data.destinations import describe_escaped_cells
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.matching import corpus_steps
from sentmill.jobs.matching.corpus_steps import CORPUS_SAMPLE, MatchContext
from sentmill.jobs.matching.output import MatchTable
from sentmill.jobs.matching.payloads import (
    BUILD_INDEX,
    CORPUS,
    EARLIER_INDEX,
    FIND_MATCHES,
    INDEX,
    PREPARE_CORPUS,
    SEARCH,
    MatchPlan,
    MatchRequest,
)
from sentmill.jobs.matching.spec import RERANK_MODEL, MatchSpec
from sentmill.jobs.matching.staging import open_corpus_reader, stage_corpus
from sentmill.jobs.models import references
from sentmill.jobs.scoring.isolation import ScoringContext
from sentmill.jobs.scoring.payloads import PrecisionCheck
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.jobs.scoring.workflow import ScoringWorkflow
from sentmill.storage.ledger.schema import Job, Step
from sentmill.storage.ledger.steps import StepOutcome
from sentmill.storage.records import from_json
from sentmill.storage.tables.formats import Format, get_format
from sentmill.storage.workspace import Workspace

# The limits of a search step.
_MAX_QUERIES, _MAX_MATCHES, _MAX_RERANKED_PAIRS = 16_384, 1 << 20, 8192


class MatchWorkflow(CorpusWorkflow[MatchSpec]):
    plan_type = MatchPlan  # type: ignore[assignment]  # mypy narrows the base's attribute to its exact class.

    def check(
        self, workspace: Workspace, spec: ScoringSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        assert isinstance(spec, MatchSpec)
        open_corpus_reader(spec, spec.list_other_inputs()[0])
        model, sources = super().check(workspace, spec, inputs, output)
        if spec.rerank and model:
            model.others[RERANK_MODEL], model_config = references.resolve_model(workspace, spec.rerank_model)
            spec.build_rerank_spec().check_model(model_config)
            sources.fingerprints |= describe_sources([], [], model).fingerprints
        return model, sources

    def list_stages(self, spec: MatchSpec, row_count: int) -> list[Stage]:
        max_pairs = _MAX_RERANKED_PAIRS if spec.rerank else _MAX_MATCHES
        rows_per_step = spec.shard_rows or max(1, min(_MAX_QUERIES, max_pairs // spec.candidate_count))
        return [Stage(INDEX, BUILD_INDEX), Stage(SEARCH, FIND_MATCHES, rows_per_step, reads_all_rows=False)]

    def stage(self, context: StagingContext[ScoringSpec]) -> StagedJob:
        spec = cast(MatchSpec, context.spec)
        corpus_plan, corpus_shards = stage_corpus(cast(StagingContext[MatchSpec], context))
        staged, row_counts = super().stage(context), [row_count for _, row_count in corpus_shards]
        assert context.job.destination
        if get_format(Path(context.job.destination.name)) == Format.XLSX and not spec.min_score:
            from sentmill.storage.tables.sheet_writing import check_sheet_size  # XlsxWriter is slow to import.

            check_sheet_size(staged.row_count * min(spec.top_k, sum(row_counts)), 1)
        plan = MatchPlan(**asdict(staged.plan), corpus=corpus_plan, corpus_row_counts=row_counts)
        plan.files[CORPUS_SAMPLE] = corpus_plan.files.pop("sample")
        steps = [
            Step(name=CORPUS, stage=1, position=position, input={"shard": artifact})
            for position, (artifact, _) in enumerate(corpus_shards, start=1)
        ]
        for step in staged.steps:
            step.stage += 2
        return replace(staged, steps=[Step(name=PREPARE_CORPUS, stage=0), *steps, *staged.steps], plan=plan)

    def run_step(self, context: ScoringContext) -> StepOutcome:
        match_context, run_scoring_step = cast(MatchContext, context), partial(ScoringWorkflow.run_step, self)
        if context.step.name == PREPARE_CORPUS:
            return corpus_steps.prepare_corpus(match_context, run_scoring_step)
        if context.step.name == CORPUS:
            return corpus_steps.embed_corpus_shard(match_context, run_scoring_step)
        outcome = super().run_step(context)
        if context.step.name == INDEX:
            outcome.plan = context.plan
            outcome.metrics["corpus"]["reused_rows"] = corpus_steps.count_reused_rows(match_context)
        return outcome

    def extend_request(self, context: ScoringContext, request: CorpusRequest[Any]) -> CorpusRequest[Any]:
        if context.step.name == INDEX and (path := corpus_steps.fetch_earlier_index(cast(MatchContext, context))):
            request.files[EARLIER_INDEX] = path
        checks = from_json(context.job.metrics.get("rerank_checks", {}), dict[str, PrecisionCheck])
        return MatchRequest(**asdict(request), query_count=context.job.rows_read, rerank_checks=checks)

    def build_output_table(self, job: Job, stored: StoredResults) -> OutputTable:
        return MatchTable(stored, from_json(job.plan_json, MatchPlan))

    def format_summary(self, job: Job, duration: str) -> str:
        assert job.destination
        corpus, search, hint = job.metrics["corpus"], job.metrics["search"], describe_escaped_cells(job.metrics)
        recall = "" if search["method"] == "exact" else f" with recall {search['recall']:.3f}"
        reused = f" ({corpus['reused_rows']:,} reused)" if corpus["reused_rows"] else ""
        return (
            f"Wrote {job.destination.path}: {job.counts.scored:,} queries searched, {job.counts.rejected:,} rejected, "
            f"among {corpus['rows']:,} corpus rows{reused}, by {search['method']} {job.spec['method']} search{recall} "
            f"in {duration}{hint and '.'}{hint}"
        )
