"""Optimize edited embeddings, with the model frozen, so that a term encodes like its meaning within sentences.

The term is inserted at random positions in built-in sample sentences, so no user text is needed.
"""

import random
from collections.abc import Mapping, Sequence

import torch

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.engine import ProgressCallback, scale_progress
from sentmill.jobs.inference.model_cache import load_sample_pairs
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.surgery.frozen_encoders import create_frozen_encoder
from sentmill.jobs.kinds.surgery.vocabulary import Vocabulary
from sentmill.jobs.models.config import ModelConfig

_STEP_COUNT = 40
_SENTENCES_PER_STEP = 2
_HELD_OUT_SENTENCES = 12
# The initial learning rate, as a fraction of the root mean square of the vector's components.
_LEARNING_RATE = 0.15
_TERM_BATCH_SIZE = 25
_MAX_CONTEXT_TOKENS = 10
_MAX_MEANING_TOKENS = 24

# The token IDs before and after a term.
Context = tuple[list[int], list[int]]


class EmbeddingFitter:
    def __init__(self, model_config: ModelConfig, vocabulary: Vocabulary, matrix: Floats, device: Device) -> None:
        torch.set_num_threads(device.threads)
        self._device = torch.device(device.name)
        self._matrix = matrix
        self._is_static = model_config.is_static
        self._encode = create_frozen_encoder(model_config, vocabulary, matrix, self._device)
        texts = [vocabulary.get_pieces(text) for pair in load_sample_pairs() for text in pair]
        self._held_out_texts, self._texts = texts[:30], texts[30:]
        self._random = random.Random(0)

    def fit(self, meanings: Mapping[int, list[int]], progress: ProgressCallback) -> dict[int, dict[str, float]]:
        """Overwrite each row that fitting improves. Return its cosine similarity to the meaning, before and after."""
        rows, fit_metrics = sorted(meanings, key=lambda row: len(meanings[row])), {}
        for start in range(0, len(rows), _TERM_BATCH_SIZE):
            batch_rows = rows[start : start + _TERM_BATCH_SIZE]
            blends = self._compute_vectors(batch_rows)
            phrases = [self._compute_vectors(meanings[row][:_MAX_MEANING_TOKENS]) for row in batch_rows]
            if self._is_static:  # A static model averages token vectors, so their sum is optimal.
                fitted = torch.stack([phrase.sum(0) for phrase in phrases])
            else:
                fitted = self._optimize(blends, phrases, scale_progress(progress, start, len(batch_rows), len(rows)))
            held_out_contexts = [self._sample_context(self._held_out_texts) for _ in range(_HELD_OUT_SENTENCES)]
            old_scores, new_scores = (
                self._compute_similarity(vectors, phrases, held_out_contexts).tolist() for vectors in (blends, fitted)
            )
            for row, vector, old_score, new_score in zip(batch_rows, fitted, old_scores, new_scores, strict=True):
                if new_score > old_score:
                    self._matrix[row] = vector.cpu().numpy()
                    fit_metrics[row] = {"before": round(old_score, 4), "after": round(new_score, 4)}
        return fit_metrics

    def _optimize(self, blends: torch.Tensor, phrases: list[torch.Tensor], progress: ProgressCallback) -> torch.Tensor:
        scale = blends.square().mean(1, keepdim=True).sqrt()
        offsets = torch.zeros_like(blends, requires_grad=True)
        optimizer = torch.optim.Adam([offsets], _LEARNING_RATE)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, _STEP_COUNT)
        for step in range(_STEP_COUNT):
            contexts = [self._sample_context(self._texts) for _ in range(_SENTENCES_PER_STEP)]
            optimizer.zero_grad()
            (-self._compute_similarity(blends + scale * offsets, phrases, contexts).sum()).backward()
            optimizer.step()
            schedule.step()
            progress(step / _STEP_COUNT)
        return (blends + scale * offsets).detach()

    def _sample_context(self, texts: Sequence[list[int]]) -> Context:
        """Return a random token span from one of `texts`, split at a random index."""
        tokens = self._random.choice(texts)
        length = self._random.randint(1, min(len(tokens), _MAX_CONTEXT_TOKENS))
        start = self._random.randint(0, len(tokens) - length)
        split_index = self._random.randint(start, start + length)
        return tokens[start:split_index], tokens[split_index : start + length]

    def _compute_similarity(
        self, vectors: torch.Tensor, phrases: list[torch.Tensor], contexts: list[Context]
    ) -> torch.Tensor:
        """Return, for each term, the mean cosine between `contexts` with the term and with its meaning inserted."""
        cosines = []
        for context in contexts:
            prefix, suffix = map(self._compute_vectors, context)
            with_term, with_meaning = (
                self._encode([torch.cat([prefix, insertion, suffix]) for insertion in insertions])
                for insertions in (vectors[:, None], phrases)
            )
            cosines.append(torch.cosine_similarity(with_term, with_meaning, -1))
        return torch.stack(cosines).mean((0, 2))

    def _compute_vectors(self, rows: list[int]) -> torch.Tensor:
        return torch.tensor(self._matrix[rows], device=self._device)
