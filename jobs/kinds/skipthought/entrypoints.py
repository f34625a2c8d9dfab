"""Child-process entry points of skip-thought training. They read local files and write a model directory."""

import numpy as np

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.kinds.skipthought.cooccurrence import compute_cooccurrence_vectors, smooth_by_stem
from sentmill.jobs.kinds.skipthought.corpus import CORPUS_FILES, Corpus, build_corpus
from sentmill.jobs.kinds.skipthought.expansion import look_up_vectors
from sentmill.jobs.kinds.skipthought.payloads import PREPARE, TRAIN, SkipThoughtRequest
from sentmill.jobs.kinds.skipthought.spec import DEFAULT_WORD_WIDTH
from sentmill.jobs.kinds.skipthought.vector_files import describe_counts, read_blocks
from sentmill.jobs.training.payloads import BuiltModel, PreparedData
from sentmill.storage.errors import InputError

_LEARNING_RATE = 3e-3
_TARGET_TRIPLE_COUNT, _MAX_EPOCHS = 350_000, 10


@PREPARE.implement
def prepare(request: SkipThoughtRequest, device: Device, progress: ProgressReporter) -> PreparedData:
    """Build the vocabulary, the token arrays and the initial embeddings. Return their paths and statistics."""
    spec, scratch = request.spec, request.scratch
    data = build_corpus(request.files["sentences"], scratch, spec.vocabulary, spec.min_count, progress.send_heartbeat)
    files = {name: scratch / name for name in CORPUS_FILES}
    corpus = Corpus(files)
    summary = f"{data['train_rows']:,} triples to train on and {data['valid_rows']:,} to validate on; "
    summary += f"{data['vocabulary']:,} words cover {1 - data['unknown_share']:.1%} of the text"
    if request.plan.vectors_format:
        data["vectors"] = {}
        blocks = read_blocks(
            request.files, request.plan.vectors_format, scratch, progress.send_heartbeat, data["vectors"]
        )
        embeddings, has_vector = look_up_vectors(corpus.words, blocks)
        if not embeddings.any():
            raise InputError("The --vectors file has none of the corpus's words. Choose vectors in its language.")
        data["words_with_vectors"] = int(has_vector.sum())
        summary += f", and {has_vector.sum():,} of them start from --vectors"
    else:
        embeddings, has_vector = compute_cooccurrence_vectors(corpus, spec.word_width or DEFAULT_WORD_WIDTH, spec.seed)
        embeddings = smooth_by_stem(embeddings * has_vector[:, None], corpus, spec.language)
    files["start"] = scratch / "start.npz"
    np.savez(files["start"], table=embeddings, is_filled=has_vector)
    return PreparedData(f"{summary}.{describe_counts(data.get('vectors', {}))}", files, data)


@TRAIN.implement
def train(request: SkipThoughtRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    """Train on this rank. Rank 0 saves the model and returns its metrics."""
    from sentmill.jobs.kinds.skipthought.network import SkipThoughts
    from sentmill.jobs.kinds.skipthought.objective import TripleObjective
    from sentmill.jobs.training import loop

    spec, corpus = request.spec, Corpus(request.files)
    accelerator = loop.start_accelerator(device, spec, request)
    initial_embeddings = np.load(request.files["start"])
    network = SkipThoughts(spec, corpus.counts, initial_embeddings["table"], initial_embeddings["is_filled"])
    objective = TripleObjective(accelerator, network, corpus, spec)
    epochs = (
        max(1, min(_MAX_EPOCHS, round(_TARGET_TRIPLE_COUNT / objective.row_count)))
        if spec.epochs is None
        else spec.epochs
    )
    metadata = loop.run_training_loop(
        accelerator, objective, spec, loop.Schedule(epochs, spec.learning_rate or _LEARNING_RATE), request, progress
    )
    metrics = {f"valid_{name}": round(value, 6) for name, value in objective.validate().items()}
    if not accelerator.is_main_process:
        return BuiltModel()
    network.cpu().save(request.output_path, corpus.words)
    return BuiltModel(metrics | {"training": metadata})
