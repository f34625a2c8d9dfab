"""The staged rows, as the child process reads them: one shard at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sentmill.jobs.data import shards
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.data.splitting import hash_row
from sentmill.jobs.evaluation.payloads import EvaluationRequest
from sentmill.jobs.inference.tokenization.texts import Input, TextColumns

_SAMPLE_ROWS = 1000


class StagedRows:
    """Arrays and indices cover the valid rows, which have texts and a label. No text is kept in memory."""

    def __init__(self, request: EvaluationRequest) -> None:
        self._plan, files = request.plan, request.files
        self._paths = [files[f"shard-{index}"] for index in range(self._plan.shard_count)]
        if "test" in files:
            self._paths = [_convert_examples(files["test"], request.scratch / "shard")]
        labels = shards.read_shard(files.get("test") or files["labels"], ["labels"])["labels"]
        self._labels = labels.drop_null()
        bounds = np.cumsum([shards.read_metadata(path)[1] for path in self._paths])
        self._valid_masks = np.split(labels.is_valid().to_numpy(), bounds[:-1])
        self._starts = np.cumsum([0, *map(np.count_nonzero, self._valid_masks)])
        self.sample = list(_get_texts(shards.read_shard(files.get("sample", self._paths[0])))[:_SAMPLE_ROWS])
        self.text_bytes = self._plan.text_bytes or self._paths[0].stat().st_size

    def __len__(self) -> int:
        return len(self._labels)

    def iterate_blocks(self) -> Iterator[tuple[int, TextColumns]]:
        """Yield the index of each shard's first valid row, and the texts of its valid rows."""
        for index, start in enumerate(self._starts[:-1].tolist()):
            if self._valid_masks[index].any():
                yield start, self._read_block(index)

    def read_texts(self, row: int) -> Input:
        index = int(np.searchsorted(self._starts, row, side="right")) - 1
        return self._read_block(index)[int(row - self._starts[index])]

    def hash_examples(self, training_hashes: set[bytes]) -> tuple[Examples, NDArray[np.bool_]]:
        """Return the rows with a hash in place of each text, which groups them as the text would, and the overlap."""
        examples, overlap = Examples([], []), np.zeros(len(self), bool)
        distinct_labels: dict[tuple[str, ...], tuple[str, ...]] = {}
        for start, block in self.iterate_blocks():
            for row, texts in enumerate(block, start):
                row_hash = hash_row(texts)
                overlap[row] = row_hash in training_hashes
                text_hashes = [row_hash] if len(texts) == 1 else [hash_row((text,)) for text in texts]
                examples.inputs.append(tuple(map(bytes.hex, text_hashes)))
            block_labels = map(tuple, self._labels[start : start + len(block)].to_pylist())
            examples.labels.extend(distinct_labels.setdefault(labels, labels) for labels in block_labels)
        return examples, overlap

    def write_results(self, added: pa.Table, scored: NDArray[np.bool_], directory: Path) -> list[Path]:
        """Write each shard's cells with its rows of `added`, which ends with `truncated`. Return the paths."""
        result_paths = []
        for index, (path, is_valid) in enumerate(zip(self._paths, self._valid_masks, strict=True)):
            shard, rows = shards.read_shard(path), self._starts[index] + is_valid.cumsum() - 1
            is_scored = is_valid & scored[rows]
            results = added.take(pa.array(rows, mask=~is_scored))
            columns: dict[str, Any] = {
                name: shard[name] for name in shards.list_columns_with_prefix((shards.CELL, shards.SOURCE), shard)
            }
            columns |= {name: results[name] for name in results.column_names}
            columns[shards.TRUNCATED] = results[shards.TRUNCATED].fill_null(False)
            reasons = pc.if_else(is_valid, "the model cannot read this text", self._plan.label_error)
            columns[shards.ERROR] = pc.coalesce(shard[shards.ERROR], pc.if_else(is_scored, None, reasons))
            result_paths.append(shards.write_shard(pa.table(columns), directory / f"result-{index}"))
        return result_paths

    def _read_block(self, index: int) -> TextColumns:
        return _get_texts(shards.read_shard(self._paths[index])).take(np.flatnonzero(self._valid_masks[index]))


def _get_texts(shard: pa.Table) -> TextColumns:
    return TextColumns(*shard.select(shards.list_columns_with_prefix(shards.TEXT, shard)).columns)


def _convert_examples(path: Path, shard_path: Path) -> Path:
    """Write the texts of the `Examples` that an earlier release staged at `path` as a shard."""
    columns = TextColumns.from_rows(Examples.load(path).inputs).columns
    return shards.write_shard(
        pa.table({f"{shards.TEXT}{index}": texts for index, texts in enumerate(columns)}), shard_path
    )
