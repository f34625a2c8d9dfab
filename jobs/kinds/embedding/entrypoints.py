"""Child-process entry point that fine-tunes an encoder and writes its directory."""

import numpy as np
from accelerate import Accelerator
from safetensors.numpy import load_file

from sentmill.jobs.core.progress import ProgressReporter
from sentmill.jobs.corpus.prompts import get_retrieval_prompts
from sentmill.jobs.data.examples import Examples
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.weights import Floats
from sentmill.jobs.kinds.embedding.objective import ContrastiveObjective
from sentmill.jobs.kinds.embedding.pair_graph import Indices, PairGraph, RetrievalTask
from sentmill.jobs.kinds.embedding.payloads import TRAIN, EmbeddingRequest
from sentmill.jobs.training import loop
from sentmill.jobs.training.entrypoints import load_base_model
from sentmill.jobs.training.payloads import BuiltModel
from sentmill.jobs.training.sentence_encoder import EncodedText, SentenceEncoder, encode_texts
from sentmill.storage.records import Json

# The learning rate is for six layers. The sample count spans all epochs.
_LEARNING_RATE, _SAMPLE_COUNT = 5e-5, 2500
_RESAMPLE_COUNT = 1000


@TRAIN.implement
def train(request: EmbeddingRequest, device: Device, progress: ProgressReporter) -> BuiltModel:
    """Train on every rank. Rank 0 saves the model and returns its metrics."""
    spec = request.spec
    accelerator = loop.start_accelerator(device, spec, request)
    base_metrics = load_file(request.files["mined"])
    objective, max_length = create_objective(request, accelerator, base_metrics.pop("negatives"), progress)
    epochs = spec.epochs or max(1, min(10, round(_SAMPLE_COUNT / objective.row_count)))
    layer_count = objective.network.transformer.config.num_hidden_layers
    schedule = loop.Schedule(epochs, spec.learning_rate or _LEARNING_RATE * min(1, 6 / layer_count))
    metrics: Json = {"training": loop.run_training_loop(accelerator, objective, spec, schedule, request, progress)}
    if base_metrics:
        metrics |= compare_with_base(objective.measure_queries(), base_metrics, request.model.name)
    if accelerator.is_main_process:
        objective.network.save(request.output_path, max_length)
    return BuiltModel(metrics)


def create_objective(
    request: EmbeddingRequest, accelerator: Accelerator, negatives: Indices, progress: ProgressReporter
) -> tuple[ContrastiveObjective, int]:
    """Return the objective and the model's length limit. --max-length shortens only the training texts."""
    base, tokenizer = load_base_model(request, None)
    examples, valid = (Examples.load(request.files[name]) for name in ("train", "valid"))
    graph, task = PairGraph(examples), RetrievalTask(examples, valid)
    prompts = [base.get_prompt(name) for name in get_retrieval_prompts(base)]

    def encode_columns(*columns: list[str]) -> list[list[EncodedText]]:
        progress.send_heartbeat()
        return [
            encode_texts(tokenizer, texts, prompt, base.pools_prompt)
            for texts, prompt in zip(columns, prompts, strict=True)
        ]

    valid_texts, max_length = encode_columns(task.queries, task.documents), tokenizer.max_length
    tokenizer.max_length = min(max_length, request.spec.max_length or max_length)
    objective = ContrastiveObjective(
        accelerator,
        SentenceEncoder(base, tokenizer.uses_types),
        graph,
        encode_columns(graph.queries, graph.documents),
        negatives,
        request.spec.hard_negatives,
        task,
        valid_texts,
        progress.send_heartbeat,
    )
    return objective, max_length


def compare_with_base(trained: dict[str, Floats], base: dict[str, Floats], base_name: str) -> Json:
    """Return the mean of each per-query metric for both encoders, and a bootstrap interval for the gain in nDCG."""
    gains, rng = trained["ndcg_at_10"] - base["ndcg_at_10"], np.random.default_rng(0)
    means = [rng.choice(gains, len(gains)).mean() for _ in range(_RESAMPLE_COUNT)]
    against = {
        "model": base_name,
        "ndcg_at_10_difference": float(gains.mean()),
        "ndcg_at_10_interval": np.quantile(means, [0.025, 0.975]).tolist(),
    }
    metrics = {name: float(values.mean()) for name, values in trained.items()}
    return metrics | {"against": against | {name: float(base[name].mean()) for name in trained}}
