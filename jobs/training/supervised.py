"""Training on labeled rows."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import median_low
from typing import Any, TypeVar

from sentmill.jobs.core.calls import ChildFunction, StepRequest
from sentmill.jobs.core.workflow import CheckedInputs, StagedJob, StagingContext, StepContext
from sentmill.jobs.data.sources import describe_sources
from sentmill.jobs.data.splitting import MIN_GROUPS
from sentmill.jobs.models import references
from sentmill.jobs.models.config import ModelConfig
from sentmill.jobs.models.hash_files import write_hashes
from sentmill.jobs.models.naming import get_existing_models
from sentmill.jobs.models.row_hashes import load_row_hashes
from sentmill.jobs.scoring.labeled_rows import find_columns, read_labeled_rows
from sentmill.jobs.training.frozen_spec import MIN_FINE_TUNING_ROWS, FreezableSpec
from sentmill.jobs.training.payloads import PREPARE, TRAIN_CLASSIFIER, BuiltModel, SupervisedPlan
from sentmill.jobs.training.spec import SupervisedSpec
from sentmill.jobs.training.staging import stage_examples
from sentmill.jobs.training.unlabeled import open_unlabeled_rows
from sentmill.jobs.training.workflow import ModelWorkflow
from sentmill.storage.payloads import AwaitedModel, ModelReference
from sentmill.storage.records import Json
from sentmill.storage.tables.reading import find_tables
from sentmill.storage.workspace import Workspace

SpecT = TypeVar("SpecT", bound=SupervisedSpec)


class SupervisedWorkflow(ModelWorkflow[SpecT, SupervisedPlan]):
    plan_type, prepare_function, prints_metrics = SupervisedPlan, PREPARE, True

    def check(self, workspace: Workspace, spec: SpecT, inputs: Sequence[Path], output: Path | None) -> CheckedInputs:
        paths = find_tables(inputs)
        find_tables(spec.list_other_inputs())
        columns = find_columns(paths[0], spec, spec.scoring, spec.is_rated)
        model, model_config, chosen_options = self.resolve_base(workspace, spec, paths, columns)
        spec.model_copy(update=chosen_options).check_base(model_config)
        for role, name in spec.get_other_models().items():
            model.others[role] = references.resolve_model(workspace, name)[0]
        sources = describe_sources(paths, spec.list_other_inputs(), model)
        sources.columns, sources.chosen_options = columns, chosen_options
        return model, sources

    def resolve_base(
        self, workspace: Workspace, spec: SpecT, paths: Sequence[Path], columns: tuple[list[str], str]
    ) -> tuple[ModelReference, ModelConfig, Json]:
        """Return the model to start from, and the options that were chosen with it."""
        return *references.resolve_model(workspace, spec.base), {}

    def build_request(self, context: StepContext[SpecT, SupervisedPlan]) -> StepRequest[SpecT, SupervisedPlan]:
        request = super().build_request(context)
        if context.step.stage == 0:  # Not at staging, when the base model may still be in training.
            hashes = load_row_hashes(context.workspace, [get_existing_models(context.job.model)["model"]])
            if hashes.fitted or hashes.seen:
                request.files["file_hashes"] = write_hashes(hashes.fitted, context.scratch / "base-hashes")
        return request


class ClassifierWorkflow(SupervisedWorkflow[FreezableSpec]):
    build_function: ChildFunction[Any, BuiltModel] = TRAIN_CLASSIFIER

    def check(
        self, workspace: Workspace, spec: FreezableSpec, inputs: Sequence[Path], output: Path | None
    ) -> CheckedInputs:
        model, sources = super().check(workspace, spec, inputs, output)
        if path := spec.get_unlabeled_path():
            open_unlabeled_rows(path, spec, sources.columns[0])
        return model, sources

    def resolve_base(
        self, workspace: Workspace, spec: FreezableSpec, paths: Sequence[Path], columns: tuple[list[str], str]
    ) -> tuple[ModelReference, ModelConfig, Json]:
        """Choose to adapt a sentence encoder for few rows, and to freeze an encoder that cannot be trained."""
        if not spec.chooses_method():
            return super().resolve_base(workspace, spec, paths, columns)
        median_rows = _count_median_class_rows(spec, paths, columns)
        has_few_rows = median_rows < MIN_FINE_TUNING_ROWS
        model, config = references.resolve_model(workspace, spec.model_copy(update={"frozen": has_few_rows}).base)
        # A signature has no modules, and every encoder that a job produces is meant for embedding.
        is_sentence_encoder = bool(config.modules) or isinstance(model, AwaitedModel)
        prefers_head = not config.is_transformer or (has_few_rows and is_sentence_encoder)
        fits_head = spec.has_separate_head or (prefers_head and not config.is_classifier)
        # Without held-out rows, an adapted encoder could not be compared with the frozen one.
        can_validate = median_rows >= MIN_GROUPS and bool(spec.valid or spec.valid_share)
        adapts = fits_head and has_few_rows and can_validate and config.is_transformer and not config.is_encoder_decoder
        return model, config, {"frozen": fits_head and not adapts, "adapt": adapts}

    def stage(self, context: StagingContext[FreezableSpec]) -> StagedJob:
        return stage_examples(context)

    def build_model(
        self, context: StepContext[FreezableSpec, SupervisedPlan], request: StepRequest[FreezableSpec, SupervisedPlan]
    ) -> BuiltModel:
        if context.spec.has_separate_head and not context.spec.adapts_encoder:
            # It needs no ranks, so the child that has prepared the rows can fit it.
            return context.executor.call_child(self.build_function, request)
        return super().build_model(context, request)


def _count_median_class_rows(spec: FreezableSpec, paths: Sequence[Path], columns: tuple[list[str], str]) -> int:
    """Return the number of different texts in the median class."""
    rows = read_labeled_rows(paths, spec, spec.scoring, columns)
    distinct_rows = set(zip(rows.inputs, spec.build_label_scheme(rows.cells).parse(rows.cells), strict=True))
    counts = Counter(label for _, labels in distinct_rows for label in labels or ())
    return median_low(counts.values() or [0])
