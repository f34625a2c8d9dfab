"""The training loop on a GPU: CUDA graphs against eager execution, and resuming from a checkpoint."""

import math
import warnings

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file

from sentmill.jobs.core.progress import CheckpointSaved, Event, ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.training.loop import Schedule, configure_device, run_training_loop
from sentmill.jobs.training.optimization import StepRunner
from sentmill.storage.errors import SentmillError
from tests.support.models import generate_sentences
from tests.support.requests import build_step_request
from tests.support.training import PAIRS, SPEC, create_objective, save_base_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def isolate_global_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    configure_device(Device("cuda:0", 1))
    yield
    torch.use_deterministic_algorithms(False)
    AcceleratorState._reset_state(reset_partial_state=True)


def run_training(base, kind="classifier", spec=SPEC, pairs=PAIRS, precision="no", learning_rate=1e-3, **request):
    """Return the objective, the run's statistics and its events."""
    accelerator, messages = Accelerator(mixed_precision=precision), []
    objective = create_objective(accelerator, base, kind, spec, pairs)
    request = build_step_request(base.parent, **request)
    statistics = run_training_loop(
        accelerator, objective, spec, Schedule(3, learning_rate), request, ProgressReporter(messages.append)
    )
    return objective, statistics, [message for message in messages if isinstance(message, Event)]


@pytest.mark.parametrize(
    ("model_type", "kind", "imbalance"),
    [
        ("bert", "classifier", "weights"),
        ("bert", "rating", "none"),
        ("camembert", "multi_label", "weights"),
        ("distilbert", "classifier", "dice"),
        ("electra", "soft_labels", "none"),
        ("roberta", "cosine", "none"),
        ("xlm-roberta", "classifier", "sampling"),
    ],
)
def test_cuda_graphs_match_eager_training(tmp_path, model_type, kind, imbalance):
    base, spec = save_base_model(tmp_path / "base", model_type), SPEC.model_copy(update={"imbalance": imbalance})
    graphed, graphed_statistics, _ = run_training(base, kind, spec)
    eager, eager_statistics, _ = run_training(base, kind, spec, micro_batch_size=spec.batch_size)
    untrained, _, _ = run_training(base, kind, spec, learning_rate=0)
    assert graphed_statistics["cuda_graphs"] > eager_statistics["cuda_graphs"] == 0
    assert graphed.compute_valid_logits() == pytest.approx(eager.compute_valid_logits(), abs=1e-3)
    assert graphed.compute_valid_logits() != pytest.approx(untrained.compute_valid_logits(), abs=1e-2)


@pytest.mark.parametrize(
    ("model_type", "precision", "max_words"),
    [
        ("bert", "no", 14),
        ("distilbert", "bf16", 14),
        ("bert", "fp16", 14),
        ("bert", "bf16", 240),
        ("mpnet", "bf16", 14),
    ],
)
def test_cuda_resumed_run_matches_uninterrupted_run(tmp_path, model_type, precision, max_words):
    base = save_base_model(tmp_path / "base", model_type, dropout=0.1, max_position_embeddings=512)
    (base / "tokenizer_config.json").write_text(
        (base / "tokenizer_config.json").read_text().replace('"model_max_length": 48', '"model_max_length": 500')
    )
    pairs = list(zip(generate_sentences(100, 1, max_words), generate_sentences(100, 2, max_words), strict=True))
    options = {"pairs": pairs, "precision": precision}
    expected, _, events = run_training(base, spec=SPEC.model_copy(update={"checkpoint_seconds": 0}), **options)
    [checkpoint] = [event.path for event in events if isinstance(event, CheckpointSaved) and event.step == 17]
    resumed, statistics, resumed_events = run_training(base, files={"checkpoint": checkpoint}, **options)
    assert (statistics["cuda_graphs"] > 0) == (model_type != "mpnet")
    assert resumed_events[-1].metrics["history"] == events[-1].metrics["history"]
    torch.testing.assert_close(resumed.network.state_dict(), expected.network.state_dict(), atol=0, rtol=0)
    if precision == "fp16":
        assert resumed._accelerator.scaler.state_dict() == expected._accelerator.scaler.state_dict()


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_cuda_steps_do_not_synchronize(tmp_path, micro_batch_size):
    accelerator = Accelerator(mixed_precision="bf16")
    runner = StepRunner(
        accelerator, create_objective(accelerator, save_base_model(tmp_path / "base", "bert")), micro_batch_size
    )
    rows = list(range(8))
    for step in range(2):  # Warm-up, then capture.
        runner.run_step(rows, 1e-3, [step])
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        results = [runner.run_step(rows, 1e-3, [step]) for step in range(2, 12)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results[-1][0] < results[0][0]


@pytest.mark.parametrize("checkpoint_seconds", [0, 120])
def test_cuda_nan_is_reported_at_its_step_and_never_checkpointed(tmp_path, checkpoint_seconds):
    accelerator, spec = Accelerator(), SPEC.model_copy(update={"checkpoint_seconds": checkpoint_seconds})
    objective = create_objective(accelerator, save_base_model(tmp_path / "base", "bert"))
    objective._targets = objective._targets.float()
    objective._targets[0] = math.nan
    objective.create_epoch_sampler = lambda batch_size, rng: lambda position: [0 if position == 5 else 1, 2, 3]
    with pytest.raises(SentmillError, match="NaN at step 6"):
        run_training_loop(
            accelerator, objective, spec, Schedule(1, 1e-3), build_step_request(tmp_path), ProgressReporter(print)
        )
    checkpoints = [load_file(path) for path in tmp_path.glob("checkpoint-*")]
    assert len(checkpoints) == (0 if checkpoint_seconds else 5)
    assert all(tensor.isfinite().all() for checkpoint in checkpoints for tensor in checkpoint.values())
