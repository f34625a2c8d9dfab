"""Split rated pairs into training and validation rows without leakage."""

from pathlib import Path

from sentmill.jobs.core.workflow import StagedJob, StagingContext
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.ratings import MIN_VALID_ROWS, can_validate
from sentmill.jobs.data.splitting import compute_row_key, split_examples
from sentmill.jobs.kinds.relatedness.payloads import TRAIN
from sentmill.jobs.kinds.relatedness.training_spec import RelatednessTrainingSpec
from sentmill.jobs.models.references import load_model_config
from sentmill.jobs.scoring.labeled_rows import read_labeled_rows
from sentmill.jobs.training.audit import select_valid_ratings
from sentmill.jobs.training.payloads import SupervisedPlan
from sentmill.jobs.training.staging import stage_splits
from sentmill.jobs.training.supervised import SupervisedWorkflow
from sentmill.storage.errors import InputError
from sentmill.storage.tables.reading import find_tables


class RelatednessWorkflow(SupervisedWorkflow[RelatednessTrainingSpec]):
    build_function = TRAIN

    def stage(self, context: StagingContext[RelatednessTrainingSpec]) -> StagedJob:
        job, spec = context.job, context.spec
        rows = read_labeled_rows([*map(Path, job.sources.tables)], spec, spec.scoring, job.sources.columns)
        examples, rejections, scale = select_valid_ratings(rows, spec.scale, spec.max_errors)
        if not examples.get_ratings().std():
            raise InputError(f"Every row has the same rating in {rows.label_column!r}. Check --label.")
        pair_keys = {compute_row_key(texts) for texts in examples.inputs}
        metadata = {"duplicates": len(examples) - len(pair_keys)}
        notes = [f"Ratings run from {scale[0]:g} to {scale[1]:g}; {metadata['duplicates']:,} duplicate rows."]
        if rejections:
            notes.append(f"{len(rejections):,} rows are left out, the first because: {rejections[0]}.")
        if spec.valid:
            valid_rows = read_labeled_rows(find_tables([spec.valid]), spec, spec.scoring, job.sources.columns)
            valid_candidates = select_valid_ratings(valid_rows, scale, spec.max_errors)[0]
            train = examples
            valid = valid_candidates.take(
                row for row, texts in enumerate(valid_candidates.inputs) if compute_row_key(texts) not in pair_keys
            )
            metadata["overlap_with_valid"] = len(valid_candidates) - len(valid)
            notes.append(
                f"Of {len(valid_candidates):,} --valid rows, "
                f"{len(valid_candidates) - len(valid):,} are also training rows and left out."
            )
        else:
            train, valid = split_examples(examples, spec.valid_share, spec.seed, stratified=False)
        if not can_validate(valid.get_ratings()):
            if spec.valid:
                raise InputError(
                    f"Without its training rows, {spec.valid} has too few different ratings or under {MIN_VALID_ROWS} "
                    "rows. Leave --valid out."
                )
            train, valid = examples, Examples([], [])
            notes.append("Warning: too few rows can be held out, so there is no estimate of quality.")
        notes.append(f"Training on {len(train):,} rows, validating on {len(valid):,}.")
        plan = SupervisedPlan(scale=scale, data=metadata, rejected_count=len(rejections))
        # Centering lowers the correlation for a pretrained encoder, whose vectors share no large component.
        plan.centers_features = load_model_config(context.workspace, job.model).is_skip_thought
        return stage_splits(context, rows, train, valid, plan, notes)
