"""The encoder as deduplication uses it: calibrated cosines, and zero vectors for the texts that it cannot read."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
import pyarrow as pa

from sentmill.jobs.inference.device import Precision
from sentmill.jobs.inference.engine import ProgressCallback
from sentmill.jobs.inference.model import Model, ModelOutputs
from sentmill.jobs.inference.pooling import normalize_vectors
from sentmill.jobs.inference.scripts import load_unlearned_scripts, select_text_floors
from sentmill.jobs.inference.similarity import load_cosine_floor
from sentmill.jobs.inference.tokenization.texts import TextColumns
from sentmill.jobs.inference.tokenization.tokenizer import LongTextMode
from sentmill.jobs.inference.weights import Floats

_MAX_CACHED_WORDS = 2**16


class CalibratedEncoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.floor = load_cosine_floor(model)
        self._unlearned_scripts = load_unlearned_scripts(model)
        self.is_multilingual = 2 * sum(self._unlearned_scripts.values()) < len(self._unlearned_scripts)
        self._word_vectors: dict[str, Floats] = {}
        self._prefix_token_count = model.tokenizer.count_prompt_tokens("a")
        self.is_word = lru_cache(maxsize=_MAX_CACHED_WORDS)(self._is_single_token)

    def encode(
        self,
        texts: TextColumns,
        precision: Precision = "fp32",
        long: LongTextMode = "cut",
        progress: ProgressCallback | None = None,
    ) -> ModelOutputs:
        """Return a unit vector for each text, or a zero vector if the model cannot read its script or tokens."""
        outputs = self._model.run(texts, precision, long, progress=progress)
        vectors = normalize_vectors(outputs.values)
        is_unlearned = select_text_floors(texts.columns[0], 0, self._unlearned_scripts) > 0
        vectors[is_unlearned | ~np.isfinite(vectors[:, 0])] = 0
        return ModelOutputs(vectors, outputs.truncated)

    def encode_words(self, words: Collection[str]) -> dict[str, Floats]:
        if len(self._word_vectors) > _MAX_CACHED_WORDS:
            self._word_vectors.clear()
        if missing := sorted(word for word in words if word not in self._word_vectors):
            vectors = self.encode(TextColumns(pa.array(missing))).values
            self._word_vectors.update(zip(missing, vectors, strict=True))
        return {word: self._word_vectors[word] for word in words}

    def calibrate(self, cosines: Floats) -> Floats:
        """Map `cosines` to the scale on which unrelated texts have about 0 with every encoder."""
        return np.clip((cosines - self.floor) / (1 - self.floor), 0, 1)

    def _is_single_token(self, word: str) -> bool:
        # Some tokenizers attach the preceding space to a word.
        return self._model.tokenizer.count_prompt_tokens(f"a {word}") == self._prefix_token_count + 1
