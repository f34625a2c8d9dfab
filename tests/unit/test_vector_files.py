"""Word-vector files as they are distributed: compressed, truncated, or with irregular entries."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pyarrow
import pytest
from gensim.models import FastText, KeyedVectors
from gensim.models.fasttext import save_facebook_model

from sentmill.jobs.kinds.skipthought import vector_files
from sentmill.storage.errors import InputError


def compress_zip(data, names=("member",)):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, data)
    return buffer.getvalue()


COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "zip": compress_zip,
}


def read_vectors(path, named_format="auto"):
    """Return the vectors by word, and the counts."""
    vector_format, counts = vector_files.detect_format(path, named_format), {}
    files = {name: str(file_path) for name, file_path in vector_files.list_vector_files(path, vector_format).items()}
    (scratch := path.with_name(f"scratch-{path.name}")).mkdir()
    blocks = vector_files.read_blocks(files, vector_format, scratch, lambda: None, counts)
    return {word: vector.tolist() for block in blocks for word, vector in zip(*block, strict=True)}, counts


def read_content(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    return read_vectors(tmp_path / "file")


@pytest.fixture(scope="module")
def fasttext_model():
    model = FastText(vector_size=8, min_count=1, bucket=2000, workers=1)
    model.build_vocab([[f"w{index}" for index in range(300)]])
    return model


@pytest.mark.parametrize("vector_format", ["fasttext", "word2vec-binary", "word2vec-text", "glove"])
def test_compression_is_detected_by_content(tmp_path, fasttext_model, vector_format):
    path, expected = tmp_path / "plain", fasttext_model.wv
    if vector_format == "fasttext":
        save_facebook_model(fasttext_model, str(path))
    else:
        is_binary, has_header = vector_format == "word2vec-binary", vector_format != "glove"
        expected.save_word2vec_format(str(path), binary=is_binary, write_header=has_header)
    contents = {f"named.{suffix}": compress(path.read_bytes()) for suffix, compress in COMPRESSORS.items()}
    contents |= {"unnamed.bin": contents["named.gz"], "misnamed.gz": path.read_bytes()}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
        vectors, counts = read_vectors(tmp_path / name)
        assert (list(vectors), counts) == (expected.index_to_key, {"entries": 300, "non_finite": 0}), name
        np.testing.assert_allclose(list(vectors.values()), expected.vectors, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_a_truncated_download_is_refused(tmp_path, suffix):
    content = COMPRESSORS[suffix](b"".join(b"w%d 0.%d 1\n" % (index, index) for index in range(2000)))
    with pytest.raises(InputError, match="Download it again"):
        read_content(tmp_path, content[: len(content) // 2])


@pytest.mark.parametrize("suffix", ["bz2", "xz"])
def test_gensim_files_are_read_with_any_compression_that_it_writes(tmp_path, suffix):
    saved = KeyedVectors(2)
    saved.add_vectors(["dog"], [[1, 2]])
    saved.save(str(tmp_path / f"saved.{suffix}"), separately=["vectors"])
    assert read_vectors(tmp_path / f"saved.{suffix}", "gensim")[0] == {"dog": [1, 2]}


@pytest.mark.parametrize("header", [b"", b"4 2\n"])
def test_non_finite_vectors_are_counted(tmp_path, header):
    vectors, counts = read_content(tmp_path, header + b"first nan NaN\ndog 1 2\nthird 1 -inf\ncat 3 4\n")
    assert vectors == {"dog": [1, 2], "cat": [3, 4]}
    assert vector_files.describe_counts(counts) == " Dropped 2 of the 4 vectors for NaN or infinite values."


@pytest.mark.parametrize("header_count", [1, 3, 2_000_000])
def test_a_wrong_header_count_is_reported(tmp_path, header_count):
    vectors, counts = read_content(tmp_path, b"%d 2\ndog 1 2\ncat 3 4\n" % header_count)
    assert vectors == {"dog": [1, 2], "cat": [3, 4]}
    assert f"gives {header_count:,} words, but it has 2." in vector_files.describe_counts(counts)


@pytest.mark.parametrize("first_line", [b"new york 5 6", b"route 66 5 6", b"  5 6", b"1999 5 6", b""])
def test_the_first_word_of_a_glove_file_does_not_decide_the_dimension(tmp_path, first_line):
    vectors, _ = read_content(tmp_path, first_line + b"\ndog 1 2\ncat 3 4")
    assert (vectors["dog"], vectors["cat"]) == ([1, 2], [3, 4])
    assert not {"new", "route"} & vectors.keys()


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (b"9 2\ndog 1 2\ncat 3 4.", "ends after 2 of its 9 words"),
        (b"2 3\ndog 1 2 3\n1999 3 4\n", "line 3 has 2 numbers, where 3 are expected"),
        (b"2 3\ndog 1 2 3 4\ncat 1 2 3 4\n", "header gives the dimension 3, but its vectors have 4"),
        (b"2 2\ndog 0,15 0,2\ncat 0,35 0,4\n", "could not convert"),
        (b"dog 1 2\rcat 3 4\r", "end in CR alone"),
        (b"dog nan nan\n", "None of the 1 vectors"),
        (compress_zip(b"dog 1 2\n", ["50d.txt", "100d.txt"]), "an archive of 2 files"),
    ],
)
def test_malformed_files_are_refused(tmp_path, content, expected_error):
    with pytest.raises(InputError, match=expected_error):
        read_content(tmp_path, content)
