"""Model inspection functions that run in a child process."""

from pkgutil import resolve_name
from typing import Any

import numpy as np

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inspection.payloads import (
    COMPARE_TEXTS,
    FIND_NEIGHBORS,
    FIND_SPLIT_WORDS,
    ComparisonQuery,
    NeighborsQuery,
    SplitWordsQuery,
)
from sentmill.jobs.kinds.relatedness.spec import RelatednessSpec
from sentmill.jobs.kinds.relevance.spec import RelevanceSpec
from sentmill.jobs.kinds.surgery.entrypoints import load_editable_model
from sentmill.jobs.kinds.surgery.model_files import load_vocabulary
from sentmill.jobs.kinds.surgery.neighbors import compute_word_vector, find_nearest_tokens
from sentmill.jobs.kinds.topics.spec import TopicsSpec
from sentmill.jobs.models.config import read_model_config
from sentmill.jobs.scoring.scorer import Scores, round_scores
from sentmill.jobs.scoring.spec import ScoringSpec
from sentmill.storage.errors import InputError
from sentmill.storage.records import Json


@FIND_NEIGHBORS.implement
def find_neighbors(request: NeighborsQuery, device: Device, progress: ProgressReporter) -> Json:
    _, vocabulary, table = load_editable_model(request.model)
    word = request.word
    if vocabulary.find_special_token(word) or compute_word_vector(vocabulary, table, word) is None:
        raise InputError(f"{request.model.name} has no vector for {word!r}. Choose a word, or add it with surgery.")
    pieces = vocabulary.format_tokens(vocabulary.get_pieces(word))
    [neighbors] = find_nearest_tokens(vocabulary, table, [word], request.top_k, progress.send_heartbeat)
    return {"word": word, "pieces": pieces, "neighbors": neighbors}


@FIND_SPLIT_WORDS.implement
def find_split_words(request: SplitWordsQuery, device: Device, progress: ProgressReporter) -> Json:
    """Return the most frequent words that are not one token, merging spellings that normalize equally."""
    vocabulary = load_vocabulary(
        read_model_config(request.model.directory, request.model.name), request.model.cache_directory
    )
    split_words: dict[str, Json] = {}
    for word, count in request.word_counts:
        pieces = vocabulary.get_pieces(word)
        if len(pieces) > 1 or (pieces and not vocabulary.can_encode(pieces)):
            entry = {"word": word, "count": 0, "pieces": vocabulary.format_tokens(pieces)}
            split_words.setdefault(vocabulary.normalize_spelling(word), entry)["count"] += count
    return {"words": sorted(split_words.values(), key=lambda entry: -entry["count"])[: request.top_k]}


@COMPARE_TEXTS.implement
def compare_texts(request: ComparisonQuery, device: Device, progress: ProgressReporter) -> Json:
    """Return the fp32 scores that the model supports for the two texts, and their tokens."""
    texts = request.texts
    model = Model(request.model.directory, request.model.cache_directory, device)
    _, vocabulary, table = load_editable_model(request.model)
    for text in texts:
        if not len(model.tokenizer.build_windows([(text,)], "cut")):
            raise InputError(f"{request.model.name} finds no tokens in {text!r}. Give it a text with words.")
    single_inputs: list[Input] = [(text,) for text in texts]
    metrics: Json = {}
    if not model.model_config.is_classifier:
        metrics["cosine"] = _compute_cosine(model.run(single_inputs, "fp32").values)
    if scores := _compute_scores(RelatednessSpec, model, [texts]):
        metrics["relatedness"] = float(round_scores(scores["score"])[0])
    elif scores := _compute_scores(RelevanceSpec, model, [texts]):
        metrics["relevance"] = float(scores["score"][0])
    elif scores := _compute_scores(TopicsSpec, model, single_inputs, top_k=len(model.model_config.labels)):
        metrics["cosine"] = _compute_cosine(np.take_along_axis(scores["score"], scores["ranked"].argsort(1), 1))
        metrics["topics"] = [model.model_config.labels[best] for best in scores["ranked"][:, 0]]
        metrics["topic_scores"] = scores["score"][:, 0].tolist()
    vectors = [compute_word_vector(vocabulary, table, text) for text in texts if len(text.split()) == 1]
    if len(vectors) == 2 and all(vector is not None for vector in vectors):
        metrics["token_cosine"] = _compute_cosine(np.array(vectors))
    tokens = [vocabulary.format_tokens(vocabulary.encode_text(text)) for text in texts]
    return metrics | {"tokens": tokens, "truncated": bool(scores and scores["truncated"].any())}


def _compute_scores(spec_class: type[ScoringSpec], model: Model, inputs: list[Input], **options: Any) -> Scores | None:
    """Return the fp32 scores of `inputs`, or None if `spec_class` does not support `model`."""
    spec = spec_class.parse({"model": model.model_config.directory.name, **options})
    try:
        spec.check_model(model.model_config)
    except InputError:
        return None
    return resolve_name(spec.scorer)(spec, model, {}).score(inputs, "fp32", None)


def _compute_cosine(pair: Any) -> float:
    return float(round_scores(compute_cosines(pair[:1], pair[1:]))[0])
