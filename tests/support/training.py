"""Objectives over tiny transformers, for tests that call the training loop directly."""

import numpy as np
import torch
import transformers

from sentmill.jobs.data.examples import NOT_RELEVANT, RELEVANT, Examples
from sentmill.jobs.distillation.objectives import CosineObjective, LabelObjective, SoftLabels
from sentmill.jobs.inference.model_cache import ModelCache, load_tokenizer
from sentmill.jobs.kinds.relatedness.objectives import CrossEncoderObjective
from sentmill.jobs.kinds.relevance.training_spec import RelevanceTrainingSpec
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.training.classifier_objective import ClassifierObjective
from sentmill.jobs.training.network import create_classifier, create_encoder
from tests.support.models import generate_sentences, save_transformer

LABELS = [NOT_RELEVANT, RELEVANT]
PAIRS = list(zip(generate_sentences(100, 1), generate_sentences(100, 2), strict=True))
SPEC = RelevanceTrainingSpec(name="m", batch_size=8)


def save_base_model(directory, model_type, dropout=0.0, **options):
    names = ("hidden_dropout_prob", "attention_probs_dropout_prob")
    if model_type == "distilbert":
        names = ("dropout", "attention_dropout")
    return save_transformer(directory, model_type, initializer_range=0.05, **dict.fromkeys(names, dropout), **options)


def save_xlnet(directory):
    """Its `mask_emb` parameter gets no gradient in classification, and its head reads the last position."""
    vocabulary_size = len(transformers.AutoTokenizer.from_pretrained(save_transformer(directory)))
    config = transformers.XLNetConfig(
        vocab_size=vocabulary_size, d_model=32, n_layer=2, n_head=2, d_inner=32, pad_token_id=0, initializer_range=0.2
    )
    transformers.XLNetModel(config).save_pretrained(directory)
    return directory


def create_objective(accelerator, model_directory, kind="classifier", spec=SPEC, pairs=PAIRS):
    """Return an objective whose training rows are also its validation rows."""
    model_config = read_model_config(model_directory, "base")
    tokenizer = load_tokenizer(model_config, ModelCache(model_directory.with_name("cache")))
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    if kind == "cosine":
        vectors = rng.normal(0, 0.25, (len(pairs), 2, 16)).astype(np.float32)
        arguments = accelerator, create_encoder(model_config, 2), tokenizer, spec.batch_size, pairs, pairs
        return CosineObjective((vectors, vectors), *arguments, lambda: None)
    network = create_classifier(model_config, ["rating"] if kind == "rating" else LABELS, kind == "multi_label", 0)
    if kind == "soft_labels":
        logits = rng.normal(size=(len(pairs), 2)).astype(np.float32)
        arguments = accelerator, network, tokenizer, spec.batch_size, pairs, pairs
        return LabelObjective(SoftLabels(logits, logits, False), *arguments, lambda: None)
    if kind == "rating":
        examples = Examples(pairs, [(str(len(first) % 5),) for first, _ in pairs])
        return CrossEncoderObjective(accelerator, network, tokenizer, spec.batch_size, examples, examples, lambda: None)
    examples = Examples(pairs, [(LABELS["dog" in texts[0]],) for texts in pairs])
    return ClassifierObjective(accelerator, network, tokenizer, spec, examples, examples)
