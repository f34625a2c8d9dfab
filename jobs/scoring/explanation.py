"""Attribute a row's decision to its words by leave-one-out ablation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback, scale_progress
from sentmill.jobs.inference.model import Model
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import WORD
from sentmill.jobs.scoring.explanation_columns import TOP_WORD_COUNT, WEIGHTED_WORDS

# Each word costs one forward pass, and later words mostly lie beyond the model's maximum length.
_MAX_WORDS = 300
# These bound the memory of one block's variants. A longer row is a block of its own.
_BLOCK_ROWS, _BLOCK_CHARACTERS = 256, 8 << 20

# Returns a [rows, classes] matrix of log-odds or similarities, with NaN for an input that the model cannot read.
ScoreFunction = Callable[[list[Input], ProgressCallback], NDArray[Any]]
# Takes a row's scores. Returns the class to explain, and 1 if the decision is for that class or -1 if it is against.
DecisionFunction = Callable[[NDArray[Any]], tuple[int, int]]


def explain_scores(
    inputs: Sequence[Input],
    text_count: int,
    compute_scores: ScoreFunction,
    decide: DecisionFunction,
    progress: ProgressCallback,
) -> list[pa.Array]:
    """Return a column of top words for each text. A word's weight is the decrease in the score when it is removed.

    Words are ordered by their support for the decision. An order by magnitude mixes words whose effects cancel.
    """
    columns: list[list[list[dict[str, object]]]] = [[] for _ in range(text_count)]
    start = 0
    while start < len(inputs):
        words, variants = _build_block(inputs[start : start + _BLOCK_ROWS])
        scores = compute_scores(variants, scale_progress(progress, start, len(words), len(inputs)))
        position = 0
        for row_words in words:
            row_scores, position = scores[position].astype(float), position + 1
            label, direction = decide(row_scores)
            for column, text_words in zip(columns, row_words, strict=True):
                weights = row_scores[label] - scores[position : position + len(text_words), label]
                weights[~np.isfinite(weights)] = 0  # The model can read nothing of the remaining text.
                top_indices = np.argsort(-direction * weights, kind="stable")[:TOP_WORD_COUNT].tolist()
                column.append(
                    [{"word": text_words[index], "weight": round(weights[index], 4)} for index in top_indices]
                )
                position += len(text_words)
        start += len(words)
    return [pa.array(column, WEIGHTED_WORDS) for column in columns]


def choose_explanation_precision(model: Model, precision: Precision) -> Precision:
    """Return `precision`, unless it is int8: a weight is a small difference, below the quantization error."""
    return model.backend.precisions[1] if precision == "int8" else precision


def list_distinct_words(text: str) -> list[str]:
    """Return the case-insensitively distinct words of `text`, each in its first spelling."""
    spellings: dict[str, str] = {}
    for word in WORD.findall(text):
        spellings.setdefault(word.casefold(), word)
    return list(spellings.values())[:_MAX_WORDS]


def remove_words(text: str, words: set[str]) -> str:
    """Remove every occurrence of `words`, ignoring case: a remaining repetition would mask the effect."""
    removed = {word.casefold() for word in words}
    return " ".join(WORD.sub(lambda match: "" if match[0].casefold() in removed else match[0], text).split()) or "."


def _build_block(inputs: Sequence[Input]) -> tuple[list[list[list[str]]], list[Input]]:
    """Return the words of the first rows of `inputs`, and each of those rows followed by its variants."""
    words: list[list[list[str]]] = []
    variants: list[Input] = []
    character_count = 0
    for texts in inputs:
        words.append([list_distinct_words(text) for text in texts])
        variants.append(texts)
        for index, text_words in enumerate(words[-1]):
            variants += [
                (*texts[:index], remove_words(texts[index], {word}), *texts[index + 1 :]) for word in text_words
            ]
        character_count += sum(map(len, texts)) * sum(map(len, words[-1]))
        if character_count >= _BLOCK_CHARACTERS:
            break
    return words, variants
