"""The functions that produce or evaluate a model. Each returns its `Job`, whose `outputs` name a produced model."""

from collections.abc import Mapping
from typing import Unpack

from sentmill.job import Job
from sentmill.options import (
    Data,
    DistillationOptions,
    EmbeddingTrainingOptions,
    EvaluationOptions,
    ExpansionOptions,
    RelatednessTrainingOptions,
    RelevanceTrainingOptions,
    SkipThoughtOptions,
    StrPath,
    SurgeryOptions,
    TopicsTrainingOptions,
    expand_signature,
)
from sentmill.submission import run_job


@expand_signature
def train_topics(data: Data, *, name: str, **options: Unpack[TopicsTrainingOptions]) -> Job:
    """Train a classifier on texts that are labeled with one topic or several, and register it as `name`."""
    return run_job("train topics", data, {**options, "name": name})


@expand_signature
def train_relevance(data: Data, *, name: str, **options: Unpack[RelevanceTrainingOptions]) -> Job:
    """Train a cross-encoder on pairs of texts that are labeled relevant or not, and register it as `name`."""
    return run_job("train relevance", data, {**options, "name": name})


@expand_signature
def train_relatedness(data: Data, *, name: str, **options: Unpack[RelatednessTrainingOptions]) -> Job:
    """Train a relatedness scorer on pairs of texts with numeric ratings, and register it as `name`."""
    return run_job("train relatedness", data, {**options, "name": name})


@expand_signature
def train_embeddings(data: Data, *, name: str, **options: Unpack[EmbeddingTrainingOptions]) -> Job:
    """Fine-tune a sentence encoder on pairs of texts that belong together, and register it as `name`."""
    return run_job("train embeddings", data, {**options, "name": name})


@expand_signature
def train_skipthought(data: Data, *, name: str, **options: Unpack[SkipThoughtOptions]) -> Job:
    """Train a sentence encoder on running text without labels, and register it as `name`."""
    return run_job("train skipthought", data, {**options, "name": name})


@expand_signature
def expand_vocabulary(model: StrPath, *, name: str, vectors: StrPath, **options: Unpack[ExpansionOptions]) -> Job:
    """Add every word of the file `vectors` to a skip-thought encoder, and register the result as `name`."""
    return run_job("expand", None, {**options, "model": model, "name": name, "vectors": vectors})


@expand_signature
def apply_surgery(
    model: StrPath, *, name: str, edits: Data | Mapping[str, str], **options: Unpack[SurgeryOptions]
) -> Job:
    """Add words or meanings to `model` without training, and register the result as `name`."""
    return run_job("surgery", None, {**options, "model": model, "name": name, "edits": edits})


@expand_signature
def distill_model(model: StrPath, *, name: str, texts: Data, **options: Unpack[DistillationOptions]) -> Job:
    """Train a small student on the outputs of `model` for the unlabeled `texts`, and register it as `name`."""
    return run_job("distill", None, {**options, "model": model, "name": name, "texts": texts})


@expand_signature
def evaluate_model(model: StrPath, data: Data, **options: Unpack[EvaluationOptions]) -> Job:
    """Measure `model` on the labeled rows `data`. The job's `metrics` hold the results."""
    return run_job("evaluate", data, {**options, "model": model})
