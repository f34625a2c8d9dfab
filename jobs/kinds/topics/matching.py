"""Compare texts with a list of topics, without training."""

from collections.abc import Iterator, Sequence

import numpy as np

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model, ModelOutputs
from sentmill.jobs.inference.pooling import compute_cosine_matrix, normalize_vectors
from sentmill.jobs.inference.tokenization.texts import Input
from sentmill.jobs.inference.tokenization.tokenizer import WORD, LongTextMode
from sentmill.jobs.inference.weights import Floats
from sentmill.storage.errors import InputError

# The maximum number of scores per block, which bounds memory for long topic lists.
_BLOCK_SCORES = 1 << 22


class TopicMatcher:
    """Compute [texts, topics] scores in blocks of rows."""

    def __init__(self, model: Model, topics: Sequence[str], texts: Sequence[str], vectors: Floats | None) -> None:
        self._model = model
        index: dict[str, int] = {}
        self._topic_indices = np.array([index.setdefault(topic, len(index)) for topic in topics])
        self.names = list(index)
        self._texts = texts
        self.vectors = self._embed_topics() if vectors is None else vectors
        self._block_rows = max(1, _BLOCK_SCORES // len(texts))

    def score_by_sentence(
        self, inputs: Sequence[Input], precision: Precision, long: LongTextMode, progress: ProgressCallback | None
    ) -> Iterator[ModelOutputs]:
        """Yield the cosine between each text's embedding and each topic's centroid."""
        outputs = self._model.run(inputs, precision, long, progress=progress)
        centroids = np.zeros((len(self.names), self.vectors.shape[1]), np.float32)
        np.add.at(centroids, self._topic_indices, self.vectors)
        centroids = normalize_vectors(centroids)
        for start in range(0, len(inputs), self._block_rows):
            block = slice(start, start + self._block_rows)
            yield ModelOutputs(compute_cosine_matrix(outputs.values[block], centroids), outputs.truncated[block])

    def score_by_words(
        self, inputs: Sequence[Input], precision: Precision, progress: ProgressCallback | None
    ) -> Iterator[ModelOutputs]:
        """Yield the maximum cosine between any word and any topic text, plus 1 for an exact phrase match."""
        word_lists = [_split_words(text) for (text,) in inputs]
        vocabulary = {
            word: row for row, word in enumerate(dict.fromkeys(word for words in word_lists for word in words))
        }
        vectors = normalize_vectors(
            self._model.run([(word,) for word in vocabulary], precision, progress=progress).values
        )
        phrases = [f" {' '.join(_split_words(text))} " for text in self._texts]
        for start in range(0, len(inputs), self._block_rows):
            block = word_lists[start : start + self._block_rows]
            scores = np.full((len(block), len(self.names)), -np.inf, np.float32)
            for row, words in enumerate(block):
                sentence = f" {' '.join(words)} "
                similarities = vectors[[vocabulary[word] for word in set(words)]] @ self.vectors.T
                text_scores = np.fmax.reduce(similarities, initial=-np.inf) + [phrase in sentence for phrase in phrases]
                np.maximum.at(scores[row], self._topic_indices, text_scores)
            yield ModelOutputs(scores, np.zeros(len(block), bool))

    def _embed_topics(self) -> Floats:
        vectors = self._model.run([(text,) for text in self._texts], "fp32", "chunks").values
        if len(unreadable := np.flatnonzero(np.isnan(vectors[:, 0]))):
            raise InputError(f"The model finds no tokens in the topic {self._texts[unreadable[0]]!r}. Reword it.")
        return normalize_vectors(vectors)


def _split_words(text: str) -> list[str]:
    return WORD.findall(text.lower())
