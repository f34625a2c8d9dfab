"""Read word-vector files with gensim. It loads whole files into memory, so streamable formats are passed in blocks."""

import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import IO, Any

import numpy as np

from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.skipthought.spec import VectorFormat
from sentmill.storage.errors import InputError, summarize_error
from sentmill.storage.tables.compression import is_compressed, open_decompressed

Block = tuple[list[str], Floats]
# `entries` read, how many of them are `non_finite`, and `header_entries` if the header gives another number.
VectorCounts = dict[str, int]

BLOCK_WORDS = 20_000
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_HEADER = re.compile(rb" ?(\d+)[ \t]+(\d+)\s*")
_NUMBER = re.compile(rb"[-+]?(?:[\d.]+(?:e[-+]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
_SAMPLE_BYTES = 1 << 20
_DIMENSION_SAMPLE_LINES = 100
# gensim selects a decompressor by these suffixes.
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


def detect_format(path: Path, requested_format: VectorFormat) -> VectorFormat:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give --vectors a word2vec, GloVe, fastText or gensim file.")
    if requested_format != "auto":
        return requested_format
    with _translate_read_errors(path.name), open_decompressed(path) as file:
        sample = file.read(_SAMPLE_BYTES).removeprefix(_BYTE_ORDER_MARK)
    if sample.startswith(_FASTTEXT_MAGIC):
        return "fasttext"
    if sample.startswith(b"\x80"):
        raise InputError(
            f"{path} is a pickle, as gensim's own files are, and loading one can run any code in it. "
            "If you trust it, pass --vectors-format gensim."
        )
    first_line, _, body = sample.lstrip(b"\r\n").partition(b"\n")
    if b"\r" in first_line.rstrip() and not _CONTROL_BYTE.search(sample):
        raise InputError(f"The lines of {path} end in CR alone. Convert them to LF.")
    second_line = body.partition(b"\n")[0]
    if _HEADER.fullmatch(first_line):
        # Malformed text must not be read as binary, where any bytes are valid numbers.
        is_text = _count_components(second_line) >= 2 or not _CONTROL_BYTE.search(body)
        return "word2vec-text" if is_text else "word2vec-binary"
    if any(_count_components(line) >= 2 for line in (first_line, second_line)):
        return "glove"
    raise InputError(f"{path} holds no word2vec, GloVe or fastText vectors. If it is an archive, unpack it first.")


def list_vector_files(path: Path, format: VectorFormat) -> dict[str, Path]:
    """Return `path` and the array files that gensim saved next to it, keyed by the names that `read_blocks` expects."""
    siblings = [file_path for file_path in path.parent.iterdir() if file_path.name.startswith(f"{path.name}.")]
    arrays = [file_path for file_path in siblings if file_path.suffix in (".npy", ".npz")] if format == "gensim" else []
    suffix = path.suffix.lower()
    name = f"vectors{suffix}" if suffix in _COMPRESSION_SUFFIXES else "vectors"
    return {name + file_path.name.removeprefix(path.name): file_path for file_path in (path, *arrays)}


def read_blocks(
    files: Mapping[str, Path],
    format: VectorFormat,
    scratch: Path,
    send_heartbeat: Callable[[], None],
    counts: VectorCounts | None = None,
) -> Iterator[Block]:
    """Yield the words with finite vectors, and fill `counts`. No other process may use the `scratch` directory."""
    counts = {} if counts is None else counts
    counts.update(entries=0, non_finite=0)
    file_names = sorted(name for name in files if name.startswith("vectors"))
    for name in file_names:
        if not (scratch / name).is_symlink():
            (scratch / name).symlink_to(files[name])
    with _translate_read_errors("The --vectors file"):
        for keyed_vectors in _load_keyed_vectors(scratch / file_names[0], format, send_heartbeat, counts):
            for start in range(0, len(keyed_vectors.index_to_key), BLOCK_WORDS):
                words = keyed_vectors.index_to_key[start : start + BLOCK_WORDS]
                vectors = np.asarray(keyed_vectors.vectors[start : start + BLOCK_WORDS], np.float32)
                send_heartbeat()
                is_finite = np.isfinite(vectors).all(1)
                counts["entries"] += len(words)
                counts["non_finite"] += int((~is_finite).sum())
                keep_mask = is_finite & np.array([isinstance(word, str) for word in words])
                yield [word for word, keep in zip(words, keep_mask, strict=True) if keep], vectors[keep_mask]
    if counts["non_finite"] == counts["entries"]:
        raise InputError(f"None of the {counts['entries']:,} vectors in --vectors is finite. Choose another file.")


def describe_counts(counts: VectorCounts) -> str:
    """Return a sentence, with a leading space, for each irregularity in `counts`."""
    text = ""
    if counts.get("non_finite"):
        text += f" Dropped {counts['non_finite']:,} of the {counts['entries']:,} vectors for NaN or infinite values."
    if "header_entries" in counts:
        text += f" The header of --vectors gives {counts['header_entries']:,} words, but it has {counts['entries']:,}."
    return text


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # gensim, pickle and the decompressors raise many exception types.
        if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
            raise
        hint = "Download it again, or name its --vectors-format."
        raise InputError(f"{name} cannot be read: {summarize_error(error)}. {hint}") from error


def _load_keyed_vectors(
    path: Path, format: VectorFormat, send_heartbeat: Callable[[], None], counts: VectorCounts
) -> Iterator[Any]:
    from gensim.models import KeyedVectors
    from gensim.models.fasttext import load_facebook_vectors
    from gensim.utils import SaveLoad

    if format == "fasttext":
        yield load_facebook_vectors(str(_create_plain_file(path, send_heartbeat)))
    elif format == "gensim":
        saved = SaveLoad.load(str(path), mmap=None if path.suffix in _COMPRESSION_SUFFIXES else "r")
        yield getattr(saved, "wv", saved)  # A whole model, or only its vectors.
    else:
        block_file, is_binary = path.with_name("block"), format == "word2vec-binary"
        with open_decompressed(path) as file:
            dimension, entries = _read_entries(file, format, counts)
            while block := list(islice(entries, BLOCK_WORDS)):
                block_file.write_bytes(b"%d %d\n" % (len(block), dimension) + b"".join(block))
                yield KeyedVectors.load_word2vec_format(str(block_file), binary=is_binary, unicode_errors="replace")


def _create_plain_file(path: Path, send_heartbeat: Callable[[], None]) -> Path:
    """Return `path` decompressed, under a name without a suffix.

    gensim reads fastText's matrix from the file descriptor, so from a compressed file it reads the compressed bytes.
    """
    plain_path = path.with_name("fasttext")
    plain_path.unlink(missing_ok=True)
    if not is_compressed(path):
        plain_path.symlink_to(path.resolve())
        return plain_path
    with open_decompressed(path) as source, plain_path.open("wb") as target:
        while chunk := source.read(1 << 22):
            target.write(chunk)
            send_heartbeat()
    return plain_path


def _count_components(line: bytes) -> int:
    """Return the number of numeric fields at the end of `line`. Its first field is always the word."""
    return len(list(takewhile(_NUMBER.fullmatch, reversed(line.split()[1:]))))


def _read_entries(file: IO[bytes], format: VectorFormat, counts: VectorCounts) -> tuple[int, Iterator[bytes]]:
    """Return the vectors' dimension, and the bytes of each word with its vector."""
    lines = (line.removeprefix(_BYTE_ORDER_MARK) for line in file)
    if format == "glove":
        return _read_text_entries(lines, None)
    header = _HEADER.fullmatch(next(filter(bytes.strip, lines), b""))
    if not header:
        raise ValueError("its first line does not give the number of words and their dimension")
    header_count, dimension, is_binary = int(header[1]), int(header[2]), format == "word2vec-binary"

    def check_count(entries: Iterator[bytes]) -> Iterator[bytes]:
        entry_count, entry = 0, b""
        for entry in entries:
            entry_count += 1
            yield entry
        # Some writers count the header, and `head` truncates at a line end. An interrupted download ends anywhere.
        ends_at_line = not is_binary and entry.endswith(b"\n")
        if entry_count < header_count - 1 and not ends_at_line:
            raise ValueError(f"it ends after {entry_count:,} of its {header_count:,} words")
        if entry_count != header_count:
            counts["header_entries"] = header_count

    entries = _read_binary_entries(file, dimension) if is_binary else _read_text_entries(lines, dimension)[1]
    return dimension, check_count(entries)


def _read_text_entries(lines: Iterator[bytes], header_dimension: int | None) -> tuple[int, Iterator[bytes]]:
    # A word may contain spaces and numbers, so no single line determines the dimension.
    first_lines = list(islice(lines, _DIMENSION_SAMPLE_LINES))
    modes = statistics.multimode(_count_components(line) for line in first_lines if line.strip())
    dimension = header_dimension or min(modes)
    if dimension < min(modes, default=0):
        raise ValueError(f"its header gives the dimension {dimension}, but its vectors have {min(modes)}")
    return dimension, _normalize_lines(chain(first_lines, lines), dimension, 2 if header_dimension else 1)


def _normalize_lines(lines: Iterable[bytes], dimension: int, first_line_number: int) -> Iterator[bytes]:
    for line_number, line in enumerate(lines, first_line_number):
        if not (fields := line.split()):
            continue
        # A line with `dimension` fields is valid only if its word is a space.
        if len(fields) < dimension or (len(fields) == dimension and not line[:1].isspace()):
            raise ValueError(f"line {line_number:,} has {len(fields) - 1} numbers, where {dimension} are expected")
        # GloVe has entries that contain spaces. The tokenizer never produces those, so they get a placeholder.
        word = fields[0] if len(fields) == dimension + 1 else b"<%d>" % line_number
        yield b" ".join([word, *fields[-dimension:]]) + (b"\n" if line.endswith(b"\n") else b"")


def _read_binary_entries(file: IO[bytes], dimension: int) -> Iterator[bytes]:
    buffer, start = b"", 0
    while chunk := file.read(1 << 22):
        buffer, start = buffer[start:] + chunk, 0
        while (space_index := buffer.find(b" ", start)) >= 0 and (end := space_index + 1 + 4 * dimension) <= len(
            buffer
        ):
            yield buffer[start:end]
            start = end
    if buffer[start:].strip():
        raise ValueError("it ends in the middle of a vector")
