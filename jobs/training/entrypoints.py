"""Child-process entry points that prepare the rows, train a classifier and write its model directory."""

import json
from functools import partial
from pkgutil import resolve_name

from sentmill.jobs.core.calls import StepRequest
from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.ratings import can_validate
from sentmill.jobs.data.splitting import group_related_rows, hash_row
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.inference.tokenization.tokenizer import Tokenizer
from sentmill.jobs.models.config import METADATA_FILE, ModelConfig, read_model_config
from sentmill.jobs.models.hash_files import read_hashes
from sentmill.jobs.training import augmentation
from sentmill.jobs.training.heartbeat import run_with_heartbeats
from sentmill.jobs.training.inputs import TrainingInputs
from sentmill.jobs.training.payloads import (
    PREPARE,
    TRAIN_CLASSIFIER,
    BuiltModel,
    ClassifierRequest,
    PreparedData,
    SupervisedRequest,
)
from sentmill.jobs.training.spec import ClassifierSpec, SupervisedSpec
from sentmill.storage.errors import InputError
from sentmill.storage.payloads import RowCounts


@PREPARE.implement
def prepare(request: SupervisedRequest, device: Device, progress: ProgressReporter) -> PreparedData:
    """Drop rows without tokens, count the rows that will be truncated, and augment the training split."""
    spec, plan = request.spec, request.plan
    model_config, tokenizer = load_base_model(request, spec.max_length)
    splits, counts = {}, RowCounts()
    for name in ("train", "valid"):
        examples = Examples.load(request.files[name])
        windows = run_with_heartbeats(partial(tokenizer.build_windows, examples.inputs, "cut"), progress)
        splits[name] = examples.take(windows.input_indices.tolist())
        counts.rejected += len(examples) - len(windows)
        if spec.has_separate_head:  # The head is fitted on whole texts.
            is_truncated = spec.adapts_encoder and name == "train"
        else:
            is_truncated = name == "train" or spec.scoring.model_fields["long"].default == "cut"
        counts.truncated += int(windows.truncated.sum()) if is_truncated else 0
    if len(splits["train"].count_labels()) < len(plan.labels) or not len(splits["train"]):
        raise InputError("The model's tokenizer finds no tokens in some class's texts. Check --text and --model.")
    total = counts.rejected + plan.rejected_count + sum(map(len, splits.values()))
    if counts.rejected and counts.rejected + plan.rejected_count > spec.max_errors * total:
        raise InputError(
            f"The model finds no tokens in {counts.rejected:,} of {total:,} rows. Choose a --model that "
            "knows their words, or raise --max-errors to train without them."
        )
    split_counts: dict[str, int] = {}
    # A head over a frozen encoder is discarded, and with it all that the base model learned from labels.
    has_learned_labels = model_config.has_head or model_config.metadata.get("is_encoder_trained")
    if has_learned_labels and (path := request.files.get("file_hashes")):
        splits, split_counts = exclude_base_rows(splits["train"], splits["valid"], read_hashes(path), spec)
    augmented = Examples([], [])
    if isinstance(spec, ClassifierSpec) and spec.augment == "synonyms":
        augmented = augmentation.augment_examples(
            splits["train"], augmentation.create_synonym_rewriter(), spec.seed, progress
        )
    elif isinstance(spec, ClassifierSpec) and spec.augment == "typos":
        augmented = augmentation.add_typos(splits["train"], spec.seed, progress)
    elif "augment" in request.models:
        rewriter = augmentation.create_masked_rewriter(request.models["augment"].directory, device)
        augmented = augmentation.augment_examples(splits["train"], rewriter, spec.seed, progress)
    augmented = augmented.take(tokenizer.build_windows(augmented.inputs, "cut").input_indices.tolist())
    splits["train"] += augmented
    files = {name: examples.save(request.scratch / f"prepared-{name}") for name, examples in splits.items()}
    summary = f"{counts.rejected:,} rows that the model cannot read are left out; " if counts.rejected else ""
    summary += f"{counts.truncated:,} rows will be truncated to {tokenizer.max_length} tokens"
    summary += f"; {len(augmented):,} augmented rows were added." if len(augmented) else "."
    if overlap_count := split_counts.get("overlap_with_base"):
        summary += f" The base model was trained on {overlap_count:,} validation rows;"
        summary += f" validating on {len(splits['valid']):,} others."
        summary += "" if len(splits["valid"]) else " For an estimate of quality, pass new rows as --valid."
    counts.rejected += plan.rejected_count
    data = plan.data | split_counts | {"truncated": counts.truncated, "augmented": len(augmented)}
    return PreparedData(summary, files, data, counts)


def exclude_base_rows(
    train: Examples, valid: Examples, base_hashes: set[bytes], spec: SupervisedSpec
) -> tuple[dict[str, Examples], dict[str, int]]:
    """Remove the rows in `base_hashes` from `valid`. Unless they are from --valid, their groups become training rows.

    Return the two splits, and their row counts if they changed.
    """
    overlap = {row for row, texts in enumerate(valid.inputs) if hash_row(texts) in base_hashes}
    if not overlap:
        return {"train": train, "valid": valid}, {}
    groups = [[row] for row in overlap] if spec.valid else group_related_rows(valid)
    excluded = {row for group in groups if overlap.intersection(group) for row in group}
    remaining = valid.take(row for row in range(len(valid)) if row not in excluded)
    if not (can_validate(remaining.get_ratings()) if spec.is_rated else len(remaining.count_labels()) > 1):
        if spec.valid:
            raise InputError(
                f"{spec.base} was trained on {len(overlap):,} of the {len(valid):,} --valid rows, and too few others "
                "remain. Pass new rows as --valid, or leave it out."
            )
        excluded, remaining = set(range(len(valid))), Examples([], [])
    if not spec.valid:
        train += valid.take(sorted(excluded))
    counts = {"train_rows": len(train), "valid_rows": len(remaining), "overlap_with_base": len(overlap)}
    return {"train": train, "valid": remaining}, counts


@TRAIN_CLASSIFIER.implement
def train(request: ClassifierRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    """Train on every rank. Rank 0 saves the model and returns its metrics."""
    from sentmill.jobs.training import calibration, profiling

    spec, plan = request.spec, request.plan
    model_config, tokenizer = load_base_model(request, spec.max_length)
    labels, multi_label, directory = plan.labels, plan.scheme.multi_label, request.output_path
    examples, valid = (Examples.load(request.files[name]) for name in ("train", "valid"))
    fit = resolve_name(spec.get_fit_function())
    training_inputs = TrainingInputs(request, spec, model_config, tokenizer, examples, valid, labels, multi_label)
    fit_result = fit(training_inputs, device, progress)
    if fit_result is None:
        return BuiltModel()
    valid = fit_result.valid or valid
    logits, is_pairs = fit_result.valid_logits, spec.positive_label is not None
    fitted_calibration = run_with_heartbeats(
        lambda: calibration.fit_calibration(logits, valid.build_indicators(labels), is_pairs, multi_label), progress
    )
    fit_result.save(directory, fitted_calibration)
    metadata = {"thresholds": fitted_calibration.thresholds, "is_encoder_trained": fit_result.is_encoder_trained}
    (directory / METADATA_FILE).write_text(json.dumps(plan.build_metadata(spec.task) | metadata, indent=2))
    metrics = run_with_heartbeats(
        lambda: (
            calibration.estimate_metrics(logits, valid, labels, multi_label, spec.positive_label) if len(valid) else {}
        ),
        progress,
    )
    if not is_pairs:
        metrics |= profiling.profile_topic_model(training_inputs, fit_result, fitted_calibration, device, progress)
    return BuiltModel(metrics | {"training": fit_result.metadata}, is_refitted=fit_result.is_refitted)


def load_base_model(request: StepRequest[object, object], max_length: int | None) -> tuple[ModelConfig, Tokenizer]:
    base = request.models.get("base", request.model)
    model_config = read_model_config(base.directory, base.name)
    tokenizer = load_tokenizer(model_config, ModelCache(base.cache_directory))
    tokenizer.max_length = min(tokenizer.max_length, max_length or tokenizer.max_length)
    return model_config, tokenizer
