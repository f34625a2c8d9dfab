"""Split the corpus into stored shards."""

from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from sentmill.jobs.core.workflow import StagingContext
from sentmill.jobs.data import shards
from sentmill.jobs.matching.rejections import check_corpus_rows
from sentmill.jobs.matching.spec import RERANK_MODEL, MatchSpec
from sentmill.jobs.models import references
from sentmill.jobs.scoring.language import require_english
from sentmill.jobs.scoring.payloads import ScoringPlan
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.scoring.shard_sizing import choose_shard_limits, runs_on_gpu
from sentmill.jobs.scoring.staging import ShardWriter
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import Artifact


def open_corpus_reader(spec: MatchSpec, first_path: Path) -> tuple[RowReader, pa.Table | None]:
    """Return a reader that has chosen the text column in `first_path`, and the first table that it read."""

    def read_first_table(text: list[str]) -> tuple[RowReader, pa.Table | None]:
        reader = RowReader(spec.build_corpus_spec(text))
        return reader, next(reader.read(first_path), None)

    # A position in the queries says nothing about the corpus's columns.
    if spec.corpus_text is None and spec.text and not spec.text[0].isdigit():
        with suppress(InputError):
            return read_first_table(spec.text)
    try:
        return read_first_table([] if spec.corpus_text is None else [spec.corpus_text])
    except InputError as error:
        raise InputError(str(error).replace("--text", "--corpus-text")) from error


def stage_corpus(context: StagingContext[MatchSpec]) -> tuple[ScoringPlan, list[tuple[Artifact, int]]]:
    """Return the plan of the corpus steps, and each stored shard with its number of rows."""
    workspace, job, spec = context.workspace, context.job, context.spec
    paths, corpus_spec = spec.list_other_inputs(), spec.build_corpus_spec()
    reader, _ = open_corpus_reader(spec, paths[0])
    model_config = references.load_model_config(workspace, job.model)
    limits = choose_shard_limits(corpus_spec, model_config, runs_on_gpu(workspace, job))
    valid_count, first_error = 0, ""
    with ShardWriter(
        workspace.store, f"{context.prefix}/corpus", context.scratch, limits, context.report_progress
    ) as writer:
        for path in paths:
            source = str(path.relative_to(spec.corpus)) if spec.corpus.is_dir() else None
            for table in reader.read(path, source and source.encode(errors="replace").decode()):
                valid_count += table[shards.ERROR].null_count
                first_error = first_error or next(iter(table[shards.ERROR].drop_null()[:1].to_pylist()), "")
                writer.add(table)
        sample = writer.close()
    check_corpus_rows(spec, writer.rows, valid_count, first_error)
    sample_rows = shards.get_inputs(writer.sample)
    if corpus_spec.requires_english():
        require_english(job, sample_rows, hint=corpus_spec.multilingual_hint)
    if spec.rerank:
        require_english(job, sample_rows, RERANK_MODEL, "Pass --rerank-model {cross_encoder}.")
    plan = ScoringPlan(files={"sample": sample}, text_bytes=writer.text_bytes, text_columns=reader.text_columns)
    plan.text_fields = reader.list_text_fields()
    return plan, writer.shards
