"""Split a user's pairs into training and validation rows, with all the pairs of a query in one split."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext
from sentmill.jobs.data.examples import RELEVANT, Examples
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.data.splitting import compute_row_key, split_examples
from sentmill.jobs.kinds.embedding.pair_rows import find_pair_columns, read_pairs
from sentmill.jobs.kinds.embedding.payloads import MINE, TRAIN
from sentmill.jobs.kinds.embedding.training_spec import EmbeddingTrainingSpec
from sentmill.jobs.models.references import load_model_config, resolve_model
from sentmill.jobs.scoring.language import require_english
from sentmill.jobs.training.payloads import ModelPlan
from sentmill.jobs.training.staging import store_splits
from sentmill.jobs.training.workflow import ModelWorkflow
from sentmill.storage.errors import InputError
from sentmill.storage.files import compute_checksum
from sentmill.storage.ledger.schema import Step
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace

# Every epoch embeds the validation rows, and more of them would hardly narrow the estimate.
_MAX_HELD_OUT_ROWS = 5000


class EmbeddingTrainingWorkflow(ModelWorkflow[EmbeddingTrainingSpec, ModelPlan]):
    plan_type, prepare_function, build_function, prints_metrics = ModelPlan, MINE, TRAIN, True

    def check(
        self, workspace: Workspace, spec: EmbeddingTrainingSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        paths = find_tables(inputs)
        find_tables(spec.list_other_inputs())
        columns = find_pair_columns(paths, spec)
        model, model_config = resolve_model(workspace, spec.base)
        spec.check_base(model_config)
        sources = describe_sources(paths, spec.list_other_inputs(), model)
        sources.columns = columns
        return model, sources

    def stage(self, context: StagingContext[EmbeddingTrainingSpec]) -> StagedJob:
        job, spec = context.job, context.spec
        text_columns, label_column = job.sources.columns
        examples, rejections = read_pairs([*map(Path, job.sources.tables)], spec, job.sources.columns)
        require_english(job, examples.inputs)
        notes = [f"Queries are in {text_columns[0]!r} and their matches in {text_columns[1]!r}."]
        if label_column:
            negative_count = len(examples) - examples.count_labels()[RELEVANT]
            notes.append(f"{label_column!r} marks {negative_count:,} pairs as mismatches, which serve as negatives.")
        if rejections:
            notes.append(f"{len(rejections):,} rows are left out, the first because: {rejections[0]}.")
        if spec.valid:
            train, valid = examples, _read_validation_file(context, spec.valid, examples)
        else:
            fraction = min(spec.valid_share, _MAX_HELD_OUT_ROWS / len(examples))
            train, valid = split_examples(examples, fraction, spec.seed, stratified=False)
        if not (valid.count_labels()[RELEVANT] and _can_train(train)):
            train, valid = examples, Examples([], [])
            notes.append("Warning: no matching pair is held out, so there is no estimate of quality.")
        if not _can_train(train):
            raise InputError(
                "Training needs a matching pair, and at least two different texts in the column "
                f"{text_columns[1]!r}, so that one can be a negative. Check --text and --label, or add pairs."
            )
        notes.append(f"Training on {len(train):,} rows, validating on {len(valid):,}.")
        checksums = {name: compute_checksum(Path(path)) for path, name in job.sources.tables.items()}
        plan = ModelPlan(
            data={"train_rows": len(train), "valid_rows": len(valid), "sha256": checksums},
            rejected_count=len(rejections),
            text_columns=text_columns,
            files=store_splits(context, train=train, valid=valid),
            signature=replace(load_model_config(context.workspace, job.model).build_signature(), metadata={}),
        )
        row_count = len(examples) + len(rejections)
        steps = [Step(name="prepare", stage=0), Step(name="train", stage=1, rows=row_count)]
        return StagedJob(steps, plan, row_count, notes)


def _can_train(examples: Examples) -> bool:
    documents = {compute_row_key(texts[1:]) for texts in examples.inputs}
    return RELEVANT in examples.count_labels() and len(documents) > 1


def _read_validation_file(context: StagingContext[EmbeddingTrainingSpec], path: Path, train: Examples) -> Examples:
    candidates, _ = read_pairs(find_tables([path]), context.spec, context.job.sources.columns)
    train_keys = set(map(compute_row_key, train.inputs))
    valid = candidates.take(
        row for row, texts in enumerate(candidates.inputs) if compute_row_key(texts) not in train_keys
    )
    if RELEVANT not in valid.count_labels():
        raise InputError(f"Without its training rows, {path} has no matching pair. Leave --valid out.")
    return valid
