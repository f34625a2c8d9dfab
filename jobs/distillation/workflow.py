"""Distillation: one step in which the teacher scores the texts, and one that trains and measures the student."""

import os
from collections.abc import Sequence
from pathlib import Path

from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext, StepContext
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.distillation.payloads import COMPARE, COMPUTE_TARGETS, TRAIN, DistillationPlan, DistillationRequest
from sentmill.jobs.distillation.spec import DistillationSpec
from sentmill.jobs.distillation.staging import split_validation_rows
from sentmill.jobs.distillation.student_metadata import build_student_signature
from sentmill.jobs.models import references
from sentmill.jobs.scoring.language import require_english
from sentmill.jobs.scoring.rows import RowReader
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.jobs.training.sampling import sample_rows
from sentmill.jobs.training.staging import store_splits
from sentmill.jobs.training.workflow import ModelWorkflow
from sentmill.storage.errors import InputError
from sentmill.storage.files import compute_checksum
from sentmill.storage.ledger.schema import Step
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace

_MIN_ROWS = 100


class DistillationWorkflow(ModelWorkflow[DistillationSpec, DistillationPlan]):
    plan_type, prepare_function, build_function, prints_metrics = DistillationPlan, COMPUTE_TARGETS, TRAIN, True

    def check(
        self, workspace: Workspace, spec: DistillationSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        paths = find_tables([spec.texts])
        model, teacher = references.resolve_model(workspace, spec.model)
        next(RowReader(spec.build_scoring_spec(spec.infer_task(teacher))).read(paths[0]), None)
        base = teacher
        if name := spec.choose_base(teacher):
            model.others["base"], base = references.resolve_existing_model(workspace, name)
        spec.check_base(name or spec.model, base)
        return model, describe_sources(paths, [], model)

    def stage(self, context: StagingContext[DistillationSpec]) -> StagedJob:
        job, spec = context.job, context.spec
        teacher = references.load_model_config(context.workspace, job.model)
        task = spec.infer_task(teacher)
        reader = RowReader(spec.build_scoring_spec(task))
        sample = sample_rows(reader, [*map(Path, job.sources.tables)], spec.max_rows, context.report_progress)
        if sample.rejected > spec.max_errors * sample.rows:
            raise InputError(
                f"{sample.rejected:,} of {sample.rows:,} rows cannot be used, the first because: "
                f"{sample.first_error}. Check --text, or raise --max-errors."
            )
        if len(sample.inputs) < _MIN_ROWS:
            raise InputError(
                f"{spec.texts} has {len(sample.inputs)} different rows, too few to learn from. "
                f"Give at least {_MIN_ROWS}; thousands are better."
            )
        if spec.choose_base(teacher):  # Otherwise the student starts from the teacher.
            require_english(job, sample.inputs, option="base")
        train, valid = split_validation_rows(sample.inputs, spec.valid_share, spec.seed)
        # Relative paths, because these names are exported with the model.
        checksums = {
            os.path.relpath(name, spec.texts.parent): compute_checksum(Path(path))
            for path, name in job.sources.tables.items()
        }
        plan = DistillationPlan(task=task, text_columns=reader.text_columns, rejected_count=sample.rejected)
        plan.files = store_splits(context, train=train, valid=valid)
        plan.data = {"train_rows": len(train), "valid_rows": len(valid), "sha256": checksums}
        plan.signature = build_student_signature(teacher, plan)
        notes = [f"Learning {task} from {len(train):,} different rows, and measuring on {len(valid):,}."]
        steps = [Step(name="teach", stage=0), Step(name="train", stage=1, rows=sample.rows)]
        return StagedJob(steps, plan, sample.rows, notes)

    def build_model(
        self, context: StepContext[DistillationSpec, DistillationPlan], request: DistillationRequest
    ) -> BuiltModel:
        trained = super().build_model(context, request)
        compared, data = context.executor.call_child(COMPARE, request), context.plan.data_summary
        row_count = data.train_rows + data.valid_rows
        return BuiltModel(compared.metrics | trained.metrics, compared.notes, row_count=row_count)
