"""A corpus stored on disk as token IDs. Memory use while building and reading it is independent of its size."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from sentmill.jobs.inference.tokenization.lexicon import END, SPECIAL_WORDS, UNKNOWN, split_words
from sentmill.storage.errors import InputError

# The `array` type code of each file. `train` and `valid` index the sentences that have both neighbors.
_ARRAY_TYPE_CODES = {"tokens": "i", "starts": "q", "train": "q", "valid": "q"}
CORPUS_FILES = (*_ARRAY_TYPE_CODES, "vocabulary")
_FLUSH_TOKENS = 1 << 20
# While counting, the rarest words are pruned whenever the counter exceeds this multiple of `max_words`.
_PRUNE_FACTOR = 10
# The validation split is contiguous spans from across the corpus, so it shares no sentence with training.
_VALID_SPAN_LENGTH, _MAX_VALID_SPANS, _MIN_SPAN_INTERVAL = 50, 40, 20
_SAMPLE_SPAN_COUNT = 1000
_NOISE_POWER = 0.75

IntArray = NDArray[np.int64]


def build_corpus(
    text_path: Path, directory: Path, max_words: int, min_count: int, send_heartbeat: Callable[[], None]
) -> dict[str, Any]:
    """Write `CORPUS_FILES` to `directory`, and return the corpus statistics.

    `text_path` has one sentence per line, and a blank line between documents.
    """
    words, sentence_count = _find_frequent_words(text_path, max_words, min_count, send_heartbeat)
    word_to_id = {word: row for row, word in enumerate(words)}
    counts = np.zeros(len(words), np.int64)
    span_interval = max(_MIN_SPAN_INTERVAL, sentence_count // _VALID_SPAN_LENGTH // _MAX_VALID_SPANS)
    buffers = {name: array(type_code) for name, type_code in _ARRAY_TYPE_CODES.items()}
    sizes = Counter[str]()
    with ExitStack() as stack:
        files = {name: stack.enter_context((directory / name).open("wb")) for name in _ARRAY_TYPE_CODES}

        def flush() -> None:
            counts[:] += np.bincount(buffers["tokens"], minlength=len(words))
            for name, values in buffers.items():
                values.tofile(files[name])
                sizes[name] += len(values)
                del values[:]

        buffers["starts"].append(0)
        sentence_index, consecutive_count, split = 0, 0, "train"
        for sentence in _read_sentences(text_path, send_heartbeat):
            if sentence is None:
                consecutive_count = 0
                continue
            previous_split = split
            split = "valid" if (sentence_index // _VALID_SPAN_LENGTH + 1) % span_interval == 0 else "train"
            consecutive_count = consecutive_count + 1 if split == previous_split else 1
            if consecutive_count >= 3:
                buffers[split].append(sentence_index - 1)
            buffers["tokens"].extend([word_to_id.get(word, UNKNOWN) for word in sentence])
            buffers["starts"].append(sizes["tokens"] + len(buffers["tokens"]))
            sentence_index += 1
            if len(buffers["tokens"]) > _FLUSH_TOKENS:
                flush()
        flush()
    if not sizes["train"]:
        raise InputError("No document has three sentences with words in a row. Give running text, such as books.")
    counts[END] = sentence_index
    (directory / "vocabulary").write_text("".join(map("{} {}\n".format, words, counts)), encoding="utf-8")
    return {
        "sentences": sentence_index,
        "tokens": sizes["tokens"],
        "vocabulary": len(words) - len(SPECIAL_WORDS),
        "unknown_share": round(float(counts[UNKNOWN] / sizes["tokens"]), 4),
        "train_rows": sizes["train"],
        "valid_rows": sizes["valid"],
    }


class Corpus:
    def __init__(self, files: dict[str, Path]) -> None:
        self._tokens, self._starts, self.train, self.valid = (
            np.memmap(files[name], type_code, "r") if files[name].stat().st_size else np.zeros(0, type_code)
            for name, type_code in _ARRAY_TYPE_CODES.items()
        )
        entries = [line.split(" ") for line in files["vocabulary"].read_text(encoding="utf-8").splitlines()]
        self.words = [word for word, _ in entries]
        self.counts = np.array([int(count) for _, count in entries])

    def get_sentences(self, indices: IntArray, max_length: int) -> tuple[IntArray, IntArray]:
        """Return the concatenated token IDs and lengths of the sentences at `indices`, truncated to `max_length`."""
        starts = self._starts[indices]
        lengths = np.minimum(self._starts[indices + 1] - starts, max_length)
        token_indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths) + np.arange(lengths.sum())
        return self._tokens[token_indices].astype(np.int64), lengths

    def sample(self, max_tokens: int) -> NDArray[np.int32]:
        """Return up to `max_tokens` token IDs, as contiguous spans from across the corpus."""
        return np.concatenate(
            [chunk[: max_tokens // _SAMPLE_SPAN_COUNT] for chunk in np.array_split(self._tokens, _SAMPLE_SPAN_COUNT)]
        )


def compute_noise_distribution(counts: IntArray) -> np.ndarray:
    """Return the unigram distribution raised to `_NOISE_POWER` and renormalized, as in word2vec."""
    powers = np.maximum(counts, 1) ** _NOISE_POWER
    return powers / powers.sum()


def _find_frequent_words(
    text_path: Path, max_words: int, min_count: int, send_heartbeat: Callable[[], None]
) -> tuple[list[str], int]:
    counts, sentence_count = Counter[str](), 0
    limit = max(_PRUNE_FACTOR * max_words, 100_000)
    for sentence in filter(None, _read_sentences(text_path, send_heartbeat)):
        counts.update(sentence)
        sentence_count += 1
        if len(counts) > limit:
            counts = Counter(dict(counts.most_common(limit // 2)))
    words = [word for word, count in counts.most_common(max_words) if count >= min_count]
    if not words:
        raise InputError(f"No word occurs {min_count} times. Give more text, or lower --min-count.")
    return [*SPECIAL_WORDS, *words], sentence_count


def _read_sentences(text_path: Path, send_heartbeat: Callable[[], None]) -> Iterator[list[str] | None]:
    """Yield each sentence's lowercase words, and None between documents.

    Lines without a letter or digit, such as `* * *`, are skipped.
    """
    with text_path.open(encoding="utf-8", newline="\n") as file:
        for line in file:
            send_heartbeat()
            if line == "\n":
                yield None
            elif any(map(str.isalnum, line)):
                yield " ".join(split_words(line)).lower().split()
