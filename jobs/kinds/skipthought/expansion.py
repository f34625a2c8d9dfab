"""Vocabulary expansion, in the child process: a linear map from pretrained vectors to an encoder's embeddings."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.model_cache import load_sample_pairs
from sentmill.jobs.inference.pooling import compute_cosines
from sentmill.jobs.inference.tokenization.lexicon import SPECIAL_WORDS, UNKNOWN, Lexicon, split_words, write_lexicon
from sentmill.jobs.inference.tokenization.word_tokenizer import WordTokenizer
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.skipthought.payloads import EXPAND, ExpansionRequest
from sentmill.jobs.kinds.skipthought.vector_files import BLOCK_WORDS, Block, VectorCounts, describe_counts, read_blocks
from sentmill.jobs.models.config import ModelConfig, read_model_config
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.storage.errors import InputError
from sentmill.storage.records import Json

# With fewer shared words per dimension, least squares would overfit.
_MIN_WORDS_PER_DIMENSION = 2
_HELD_OUT_INTERVAL = 10


@EXPAND.implement
def expand_vocabulary(request: ExpansionRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    base, scratch = request.model, request.scratch
    model_config = read_model_config(base.directory, base.name)
    lexicon, special_count = Lexicon(model_config.directory), len(SPECIAL_WORDS)
    counts: VectorCounts = {}

    def read_vector_blocks() -> Iterator[Block]:
        assert request.plan.vectors_format
        return read_blocks(request.files, request.plan.vectors_format, scratch, progress.send_heartbeat, counts)

    trained_words = list(
        islice(lexicon.iterate_words(), special_count, special_count + model_config.network.config["trained_words"])
    )
    pretrained, is_shared = look_up_vectors(trained_words, read_vector_blocks())
    mapping, fit_metrics = fit_mapping(
        pretrained[is_shared], lexicon.vectors[special_count : special_count + len(trained_words)][is_shared]
    )
    directory = request.output_path
    model_config.copy_to(directory)
    new_blocks = ((words, vectors @ mapping) for words, vectors in _iterate_new_words(read_vector_blocks(), lexicon))
    row_count = write_lexicon(directory, chain(_iterate_known_words(lexicon), new_blocks))
    coverage_before, coverage_after = (
        _compute_coverage(model, request, progress.send_heartbeat)
        for model in (model_config, read_model_config(directory, base.name))
    )
    coverage: Json = {"words_before": len(lexicon.vectors) - special_count, "words_after": row_count - special_count}
    coverage |= {"text_before": coverage_before, "text_after": coverage_after}
    summary = (
        f"from {coverage['words_before']:,} words to {coverage['words_after']:,}; coverage of "
        f"{'--texts' if request.spec.texts else 'everyday English'} from {coverage_before:.1%} to "
        f"{coverage_after:.1%}. The map was fitted on {fit_metrics['shared_words']:,} shared words; "
        f"on held-out ones its R² is {fit_metrics['held_out_r2']:.3f} "
        f"and its mean cosine {fit_metrics['held_out_cosine']:.3f}.{describe_counts(counts)}"
    )
    return BuiltModel({"fit": fit_metrics, "coverage": coverage, "vectors": counts}, summary=summary)


def look_up_vectors(words: Sequence[str], blocks: Iterable[Block]) -> tuple[Floats, np.ndarray]:
    """Return a vector for each of the lowercase `words`, and a mask of the words that `blocks` contains.

    An exact match takes precedence over an entry that differs in case.
    """
    word_to_row = {word: row for row, word in enumerate(words)}
    matrix, has_vector = np.zeros((len(words), 0), np.float32), np.zeros(len(words), bool)
    for entries, vectors in blocks:
        if not matrix.size:
            matrix = np.zeros((len(words), vectors.shape[1]), np.float32)
        for entry, vector in zip(entries, vectors, strict=True):
            if (row := word_to_row.get(entry.lower())) is not None and (entry == words[row] or not has_vector[row]):
                matrix[row], has_vector[row] = vector, True
    return matrix, has_vector


def fit_mapping(pretrained: Floats, embeddings: Floats) -> tuple[Floats, Json]:
    """Return the least-squares map from `pretrained` to `embeddings`, and its metrics.

    The map is fitted on all rows. The metrics are those of a second map, fitted on 90% and evaluated on the rest.
    """
    min_word_count = max(_MIN_WORDS_PER_DIMENSION * pretrained.shape[1], 2 * _HELD_OUT_INTERVAL)
    if len(embeddings) < min_word_count:
        raise InputError(
            f"The encoder and the vectors share {len(embeddings):,} words, and a map from {pretrained.shape[1]} "
            f"dimensions needs {min_word_count:,}. Choose vectors in the corpus's language or with fewer dimensions, "
            "or train on more text."
        )

    def solve_least_squares(rows: Any) -> Floats:
        return np.linalg.lstsq(pretrained[rows].astype(float), embeddings[rows], rcond=None)[0].astype(np.float32)

    held_out_mask = np.arange(len(embeddings)) % _HELD_OUT_INTERVAL == _HELD_OUT_INTERVAL - 1
    predicted, expected = pretrained[held_out_mask] @ solve_least_squares(~held_out_mask), embeddings[held_out_mask]
    r_squared = 1 - np.square(predicted - expected).sum() / np.square(expected - expected.mean(0)).sum()
    metrics = {"held_out_r2": r_squared, "held_out_cosine": compute_cosines(predicted, expected).mean()}
    counts = {"shared_words": len(embeddings), "held_out_words": len(expected)}
    return solve_least_squares(slice(None)), counts | {name: round(float(value), 4) for name, value in metrics.items()}


def _iterate_known_words(lexicon: Lexicon) -> Iterator[Block]:
    words = lexicon.iterate_words()
    for start in range(0, len(lexicon.vectors), BLOCK_WORDS):
        yield list(islice(words, BLOCK_WORDS)), lexicon.vectors[start : start + BLOCK_WORDS]


def _iterate_new_words(blocks: Iterable[Block], lexicon: Lexicon) -> Iterator[Block]:
    """Yield the entries that are single tokens and are not in `lexicon`.

    The lookup ignores case, because adding "The" would shadow the trained "the".
    """
    for words, vectors in blocks:
        unknown_indices = np.flatnonzero(lexicon.look_up_rows(words) == UNKNOWN).tolist()
        new_indices = [index for index in unknown_indices if split_words(words[index]) == [words[index]]]
        yield [words[index] for index in new_indices], vectors[new_indices]


def _compute_coverage(
    model_config: ModelConfig, request: ExpansionRequest, send_heartbeat: Callable[[], None]
) -> float:
    """Return the fraction of the word tokens in --texts, or in the built-in sample, that the model knows."""
    tokenizer, lexicon = WordTokenizer(model_config.network), Lexicon(model_config.directory)
    known_count = total_count = 0
    for texts in _read_coverage_texts(request):
        words = [word for text in texts for word in tokenizer.split_words(text) if any(map(str.isalpha, word))]
        known_count += int((lexicon.look_up_rows(words) != UNKNOWN).sum())
        total_count += len(words)
        send_heartbeat()
    return round(known_count / max(total_count, 1), 4)


def _read_coverage_texts(request: ExpansionRequest) -> Iterator[list[str]]:
    if "texts" not in request.files:
        yield [text for pair in load_sample_pairs() for text in pair]
        return
    with request.files["texts"].open(encoding="utf-8") as file:
        while lines := file.readlines(1 << 20):
            yield lines
