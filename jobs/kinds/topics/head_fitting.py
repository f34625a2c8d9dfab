"""`train topics --frozen` and `--adapt`: logistic regression on a sentence encoder's embeddings."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.core.calls import LocalModel
from sentmill.jobs.core.progress import Note, ProgressReporter
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.topics.self_training import SelfTrainer, SelfTrainingResult, self_train
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.training.calibration import Calibration
from sentmill.jobs.training.cross_validation import ValidatedFit, is_significantly_worse
from sentmill.jobs.training.frozen_head import EMBEDDING_FRACTION, HeadRows, embed_texts, run_solver
from sentmill.jobs.training.inputs import FitResult, TrainingInputs
from sentmill.jobs.training.modules import OutputModule, create_dense_module, write_modules
from sentmill.jobs.training.regression import Head, Regression
from sentmill.storage.records import Json

_WORD_BOUNDARY = re.compile(r"_+|(?<=[a-z])(?=[A-Z])")
_WORD = re.compile(r"[^\W\d]{2,}")
# The cost of adapting on a row, relative to that of embedding it.
_ADAPTATION_COST = 12
_MIN_FOLD_TEXTS = 1000


@dataclass(frozen=True)
class _Encoder:
    model: LocalModel
    # Its features are the vectors of the labeled rows, and then those of the label names.
    regression: Regression


def fit_head(training_inputs: TrainingInputs, device: Device, progress: ProgressReporter) -> FitResult:
    fitter = _HeadFitter(training_inputs, device, progress)
    metadata = fitter.adapt_encoder() if training_inputs.spec.adapts_encoder else {}
    rows, encoder, fit = fitter.rows, fitter.encoder, fitter.fit
    head, logits = run_solver(lambda: rows.fit_final_head(encoder.regression, fit), progress), fit.logits
    if fitter.unlabeled_texts:
        result = fitter.self_train(head)
        head, logits, metadata["self_training"] = result.head, result.held_out_logits, result.metadata

    def save(directory: Path, calibration: Calibration) -> None:
        model_config = read_model_config(encoder.model.directory, encoder.model.name)
        _save_with_head(model_config, directory, *calibration.fold_into(*head))

    labeled_count = len(training_inputs.train) + len(training_inputs.valid)
    fold_features = [fold_encoder.regression.features[:labeled_count] for fold_encoder in fitter.fold_encoders]
    is_adapted = metadata.get("adapted", False)
    return FitResult(
        logits,
        save,
        metadata | rows.describe_fit(fit),
        rows.is_refitted,
        rows.held_out,
        encoder.regression.features[:labeled_count],
        is_encoder_trained=is_adapted,
        fold_features=[*zip(rows.folds, fold_features, strict=True)] if is_adapted and rows.is_cross_validated else [],
    )


class _HeadFitter:
    """Holds the final encoder, the encoder of each fold, and the folds' heads. All encoders start as the base."""

    def __init__(self, training_inputs: TrainingInputs, device: Device, progress: ProgressReporter) -> None:
        self._inputs, self._device, self._progress = training_inputs, device, progress
        labeled, names = training_inputs.train + training_inputs.valid, build_name_examples(training_inputs.labels)
        path, base = training_inputs.request.files.get("unlabeled"), training_inputs.request.model
        self.unlabeled_texts = Examples.load(path).inputs if path else []
        self._completed_cost, self._total_cost = 0, self._estimate_cost()
        vectors = self._embed_texts(base, labeled.inputs + names.inputs)
        is_readable = np.isfinite(vectors[:, 0])
        names = names.take(np.flatnonzero(is_readable[len(labeled) :]).tolist())
        self.rows, self._texts = HeadRows(training_inputs, names), labeled.inputs + names.inputs
        self.encoder = self._create_encoder(base, vectors[is_readable])
        self.fold_encoders = [self.encoder] * len(self.rows.folds)
        self.fit = self._fit_fold_heads(self.fold_encoders)

    def adapt_encoder(self) -> Json:
        """Replace the encoders by adapted ones, unless those predict the held-out rows worse. Return the metadata."""
        from sentmill.jobs.kinds.topics.adaptation import EncoderAdapter

        rows, scratch, texts = self.rows, self._inputs.request.scratch, [text for (text,) in self._texts]
        adapter = EncoderAdapter(self._inputs, texts, self.encoder.regression.features, rows.targets > 0, self._device)
        metadata: Json = {}

        def train_encoder(train_rows: NDArray[np.int_], is_trial: bool) -> _Encoder:
            directory = Path(mkdtemp(dir=scratch))  # A retry with a smaller batch has the same scratch directory.
            model = LocalModel(self._inputs.request.model.name, directory / "model", directory / "cache")
            progress = self._allocate_progress(_ADAPTATION_COST * len(train_rows))
            metadata.update(adapter.train_encoder(train_rows, model.directory, progress, is_trial))
            return self._create_encoder(model, self._embed_texts(model, self._texts))

        # With a validation split, the one fold's encoder is also the final one.
        encoders = [train_encoder(fold.train_rows, rows.is_cross_validated) for fold in rows.folds]
        fit = self._fit_fold_heads(encoders)
        if encoders and is_significantly_worse(fit.logits, self.fit.logits, rows.held_out_truth, rows.multi_label):
            note = "The adapted encoder is worse on held-out rows, so the frozen one is kept."
            self._progress.send_event(Note(note, {"history": []}))
            return {"adapted": False}
        self.fit, self.fold_encoders = fit, encoders
        needs_final_run = rows.is_cross_validated or not encoders
        self.encoder = train_encoder(rows.final_rows, False) if needs_final_run else encoders[0]
        return metadata | {"adapted": True}

    def self_train(self, head: Head) -> SelfTrainingResult:
        def create_trainer(encoder: _Encoder, texts: list[Input]) -> SelfTrainer:
            vectors = self._embed_texts(encoder.model, texts)
            features = np.vstack([encoder.regression.features, vectors[np.isfinite(vectors[:, 0])]])
            return run_solver(lambda: SelfTrainer(features, self.rows.targets, self._device), self._progress)

        texts = self.unlabeled_texts
        trainer = create_trainer(self.encoder, texts)
        # Folds with their own encoders embed a sample each, so that together they cost about as much as `trainer`.
        sample = texts[:: max(1, min(len(self.fold_encoders), len(texts) // _MIN_FOLD_TEXTS))]
        fold_trainers = [
            trainer if encoder is self.encoder else create_trainer(encoder, sample) for encoder in self.fold_encoders
        ]
        return run_solver(lambda: self_train(trainer, fold_trainers, self.rows, self.fit, head), self._progress)

    def _fit_fold_heads(self, encoders: list[_Encoder]) -> ValidatedFit:
        return run_solver(
            lambda: self.rows.fit_fold_heads([encoder.regression for encoder in encoders]), self._progress
        )

    def _create_encoder(self, model: LocalModel, vectors: Floats) -> _Encoder:
        return _Encoder(model, run_solver(lambda: Regression(vectors, self._inputs.multi_label), self._progress))

    def _embed_texts(self, model: LocalModel, texts: list[Input]) -> Floats:
        return embed_texts(model, texts, self._inputs.spec.precision, self._device, self._allocate_progress(len(texts)))

    def _estimate_cost(self) -> int:
        """Return the cost of all embedding and adapting, in embedded rows."""
        row_count = len(self._inputs.train) + len(self._inputs.valid) + len(self._inputs.labels)
        run_count = 1 + self._inputs.request.plan.data.get("folds", 0) if self._inputs.spec.adapts_encoder else 0
        unlabeled_cost = len(self.unlabeled_texts) * (2 if run_count > 1 else 1)
        return row_count * (1 + run_count * (_ADAPTATION_COST + 1)) + unlabeled_cost

    def _allocate_progress(self, cost: int) -> ProgressReporter:
        """Return a reporter for the next part of the work."""
        self._completed_cost += cost
        scale = EMBEDDING_FRACTION / self._total_cost
        return self._progress.select_range(scale * (self._completed_cost - cost), scale * self._completed_cost)


def build_name_examples(labels: list[str]) -> Examples:
    """Return each label's name as one more row of its class, unless other labels have the same words, as ids do."""
    texts = [_WORD_BOUNDARY.sub(" ", label) for label in labels]
    words = [tuple(_WORD.findall(text)) for text in texts]
    counts = Counter(words)
    indices = [index for index, key in enumerate(words) if key and counts[key] == 1]
    return Examples([(texts[index],) for index in indices], [(labels[index],) for index in indices])


def _save_with_head(base: ModelConfig, directory: Path, weight: Floats, bias: Floats) -> None:
    """Save a sentence-transformers model whose last module outputs the logits."""
    base.copy_to(directory)
    paths = ((module.kind, module.directory.relative_to(base.directory)) for module in (base.network, *base.modules))
    added_modules = [create_dense_module(weight, bias)]
    if not base.modules and base.is_transformer:
        added_modules.insert(
            0, OutputModule("Pooling", {"embedding_dimension": weight.shape[1], "pooling_mode": base.pooling[0]})
        )
    write_modules(directory, [(kind, "/".join(path.parts)) for kind, path in paths], added_modules)
    settings = {name: base.settings[name] for name in ("prompts", "default_prompt_name") if name in base.settings}
    (directory / "config_sentence_transformers.json").write_text(json.dumps(settings))
