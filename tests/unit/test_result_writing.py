import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from sentmill.jobs.data import shards
from sentmill.jobs.scoring.results import merge_result_shards
from sentmill.storage.artifacts import Store
from sentmill.storage.errors import DamagedFileError
from sentmill.storage.files import matches_checksum
from sentmill.storage.tables.formats import Format, get_format, is_gzip
from sentmill.storage.tables.writing import TableStream, write_table

VECTORS = pa.list_(pa.float32())


def write_batches(path, table, batch_row_count):
    batches = [table.slice(start, batch_row_count) for start in range(0, len(table), batch_row_count)]
    stream = TableStream({field.name: {field.type} for field in table.schema}, len(table), lambda _: iter(batches))
    write_table(stream, path, Format.PARQUET, compress=False)
    return path


def generate_vectors(row_count, dimension, null_fraction=0.0):
    rng = np.random.default_rng(0)
    values = rng.normal(size=row_count * dimension).astype(np.float32)
    offsets = np.arange(row_count + 1, dtype=np.int32) * dimension
    return pa.ListArray.from_arrays(offsets, values, mask=pa.array(rng.random(row_count) < null_fraction))


@pytest.mark.parametrize("null_fraction", [0, 0.3, 1])
@pytest.mark.parametrize(("row_count", "dimension"), [(0, 4), (1, 2), (50, 1), (3000, 384), (40_000, 3)])
def test_vectors_round_trip_across_pages_and_row_groups(tmp_path, row_count, dimension, null_fraction):
    vectors = generate_vectors(row_count, dimension, null_fraction)
    table = pa.table({"id": np.arange(row_count), "embedding": vectors, "text": pa.repeat("a", row_count)})
    actual = pq.read_table(write_batches(tmp_path / "out.parquet", table, 1700))
    assert actual.equals(table)


@pytest.mark.parametrize("row_count", [1, 5000])
@pytest.mark.parametrize("format", [Format.PARQUET, Format.NUMPY, Format.JSON_LINES])
def test_write_errors_reach_the_caller(format, row_count):
    table = pa.table({"embedding": generate_vectors(row_count, 128)})
    stream = TableStream({"embedding": {VECTORS}}, row_count, lambda _: iter([table]))
    with pytest.raises(OSError, match="No space left"):
        write_table(stream, Path("/dev/full"), format, compress=False)


@pytest.mark.parametrize("name", ["out.parquet", "out.parquet.gz", "out.npy", "out.jsonl", "out.json", "out.csv"])
def test_output_does_not_depend_on_shard_format_or_thread_count(tmp_path, monkeypatch, name):
    table = pa.table(
        {"cell:text": [f"row {index}" for index in range(900)], "embedding": generate_vectors(900, 400, 0.1)}
    )
    arrow_shard, parquet_shard = shards.write_shard(table, tmp_path / "arrow"), tmp_path / "parquet"
    pq.write_table(table, parquet_shard)
    path, checksums = tmp_path / name, set()
    for thread_count, first_shard in ((1, arrow_shard), (4, parquet_shard)):
        monkeypatch.setattr(pa, "cpu_count", lambda count=thread_count: count)
        stream = merge_result_shards([first_shard, arrow_shard], name == "out.npy", lambda: None)
        checksum = write_table(stream, path, get_format(path), is_gzip(path)).checksum
        assert matches_checksum(path, checksum)
        checksums.add(checksum)
    if name == "out.parquet":
        assert pq.read_table(path)["embedding"].equals(pa.chunked_array([table["embedding"].chunk(0)] * 2))
    # The Parquet footer names the list's element field as the first shard does.
    assert len(checksums) == 1 or "parquet" in name


def test_mapped_shard_outlives_the_replacement_of_its_file(tmp_path):
    table = pa.table({"a": np.arange(100_000), "b": pa.repeat("x", 100_000)})
    mapped = shards.read_shard(shards.write_shard(table, tmp_path / "shard"), ["b", "missing", "a"])
    shards.write_shard(table.slice(0, 0), tmp_path / "shard")
    assert mapped.equals(table.select(["b", "a"]))
    assert shards.read_metadata(tmp_path / "shard") == (table.schema, 0)


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_store_verifies_moved_and_copied_files(tmp_path, scheme):
    store, path = Store(f"{scheme}{tmp_path}/store"), tmp_path / "file"
    path.write_bytes(b"content")
    assert matches_checksum(path, hashlib.sha256(b"content").hexdigest())
    copied, moved = store.put(path, "a/copied"), store.move_in(path, "a/moved")
    assert not path.exists()
    assert copied.sha256 == hashlib.sha256(b"content").hexdigest()
    for artifact in (copied, moved):
        assert store.get(artifact, tmp_path).read_bytes() == b"content"
        path.write_bytes(b"damaged")
        store.move_in(path, artifact.key)
        with pytest.raises(DamagedFileError, match="checksum"):
            store.get(artifact, tmp_path)
