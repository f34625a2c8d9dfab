"""The contrastive objective: each query must rank its own document above the others in its batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from torch.nn import functional

from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.embedding.pair_graph import LOGIT_SCALE, Indices, PairGraph, RetrievalTask
from sentmill.jobs.training.cuda_graphs import copy_to_device
from sentmill.jobs.training.sentence_encoder import EncodedText, SentenceEncoder

_INFERENCE_BATCH_SIZE = 128


@dataclass
class _Batch:
    rows: list[int]
    # One query for each row, then the distinct documents.
    texts: list[EncodedText]
    # For each text, the row whose forward pass computes its gradient.
    owner_rows: Indices
    # For each row, the index of its own document, and the documents that are neither that nor a negative.
    targets: torch.Tensor
    ignore_mask: torch.Tensor
    # The vectors of `texts`, without gradients, if the batch is split over ranks or micro-batches.
    cached_vectors: torch.Tensor | None = None


class ContrastiveObjective:
    """InfoNCE over a step's whole batch, so that the gradient does not depend on ranks or micro-batches."""

    def __init__(
        self,
        accelerator: Accelerator,
        network: SentenceEncoder,
        graph: PairGraph,
        train_texts: Sequence[list[EncodedText]],
        negatives: Indices,
        negatives_per_pair: int,
        task: RetrievalTask,
        valid_texts: Sequence[list[EncodedText]],
        send_heartbeat: Callable[[], None],
    ) -> None:
        """`train_texts` has the queries and the documents of `graph`, and `valid_texts` those of `task`."""
        self.network: Any = network
        self.row_count = len(negatives)
        self._accelerator, self._graph, self._task = accelerator, graph, task
        self._query_ids, self._document_ids = graph.query_ids[graph.is_positive], graph.document_ids[graph.is_positive]
        self._queries, self._documents = train_texts
        self._negatives, self._negatives_per_pair = negatives, negatives_per_pair
        self._valid_texts, self._send_heartbeat = valid_texts, send_heartbeat

    def create_epoch_sampler(self, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
        rows = rng.permutation(self.row_count)
        # The padding sorts last.
        order = np.argsort(rng.random(self._negatives.shape) + (self._negatives < 0))
        negatives = np.take_along_axis(self._negatives, order[:, : self._negatives_per_pair], 1)

        def start_batch(step: int) -> list[int]:
            batch_rows = rows[step * batch_size : (step + 1) * batch_size]
            self._batch = self._build_batch(batch_rows, negatives[batch_rows])
            return self._batch.rows

        return start_batch

    def _build_batch(self, rows: Indices, negatives: Indices) -> _Batch:
        candidates = np.column_stack([self._document_ids[rows], negatives])
        candidates = np.where(candidates < 0, candidates[:, :1], candidates)
        document_ids, first_indices = np.unique(candidates, return_index=True)
        targets = np.searchsorted(document_ids, candidates[:, 0])
        ignore_mask = self._graph.find_related(self._query_ids[rows], document_ids)
        ignore_mask[np.arange(len(rows)), targets] = False
        texts = [self._queries[index] for index in self._query_ids[rows]]
        texts += [self._documents[index] for index in document_ids]
        owner_rows = np.concatenate([rows, rows[first_indices // candidates.shape[1]]])
        return _Batch(rows.tolist(), texts, owner_rows, *map(self._copy_to_device, (targets, ignore_mask)))

    def compute_loss(self, network: torch.nn.Module, rows: list[int], rng: np.random.Generator) -> torch.Tensor:
        """Return the loss of `rows`, whose gradient is that of the whole batch's loss with respect to their texts."""
        batch = self._batch
        is_split = len(rows) < len(batch.rows) or self._accelerator.num_processes > 1
        if is_split and batch.cached_vectors is None:  # Once in each step on every rank, as the gather requires.
            batch.cached_vectors = self._copy_to_device(self._embed_texts(batch.texts))
        indices = np.flatnonzero(np.isin(batch.owner_rows, rows))
        vectors = network([batch.texts[index] for index in indices])
        if batch.cached_vectors is not None:
            vectors = batch.cached_vectors.index_put((self._copy_to_device(indices),), vectors)
        logits = LOGIT_SCALE * vectors[: len(batch.rows)] @ vectors[len(batch.rows) :].T
        losses = functional.cross_entropy(
            logits.masked_fill(batch.ignore_mask, -torch.inf), batch.targets, reduction="none"
        )
        other_losses = losses.detach() * self._copy_to_device(~np.isin(batch.rows, rows))
        return (losses - other_losses).sum()

    def validate(self) -> dict[str, float]:
        if not self._task.queries:
            return {}
        metrics = self.measure_queries()
        return {name: float(metrics[name].mean()) for name in ("ndcg_at_10", "loss")}

    def measure_queries(self) -> dict[str, Floats]:
        vectors = [self._embed_texts(texts) for texts in self._valid_texts]
        if not all(np.isfinite(values).all() for values in vectors):
            raise FloatingPointError
        return self._task.measure_queries(*vectors)

    @torch.no_grad()
    def _embed_texts(self, texts: Sequence[EncodedText]) -> Floats:
        """Each rank embeds a subset of `texts` and gathers the rest."""
        rank, rank_count = self._accelerator.process_index, self._accelerator.num_processes
        local_indices = np.argsort([len(text.sequence.ids) for text in texts], kind="stable")[rank::rank_count]
        outputs = []
        for start in range(0, len(local_indices), _INFERENCE_BATCH_SIZE):
            self._send_heartbeat()
            indices = local_indices[start : start + _INFERENCE_BATCH_SIZE]
            outputs.append((indices, self.network([texts[index] for index in indices]).cpu().numpy()))
        indices, vectors = map(np.concatenate, zip(*gather_object(outputs), strict=True))
        return vectors[np.argsort(indices)]

    def _copy_to_device(self, array: np.ndarray) -> torch.Tensor:
        return copy_to_device(torch.from_numpy(array), self._accelerator.device)
