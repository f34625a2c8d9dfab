"""The training loop, which runs on every rank.

A step's rows and random state depend only on the seed and the step number, so resuming is deterministic.
"""

import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs

from sentmill.jobs.core.calls import StepRequest
from sentmill.jobs.core.progress import CheckpointSaved, Note, ProgressReporter
from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.torch.runtime import describe_hardware, initialize_device
from sentmill.jobs.training.checkpoints import TrainingState, get_trainable_weights, load_checkpoint, save_checkpoint
from sentmill.jobs.training.optimization import Objective, StepRunner
from sentmill.jobs.training.spec import LoopSpec
from sentmill.storage.errors import SentmillError
from sentmill.storage.records import Json

_WARM_UP_FRACTION = 0.1
# Reading losses from a GPU blocks the host, so they are read after this many steps or seconds.
_READBACK_STEPS, _READBACK_SECONDS = 32, 0.25


@dataclass(frozen=True)
class Schedule:
    epochs: int
    learning_rate: float
    # A trial run, such as that of a fold, has no checkpoints and reports neither steps nor epochs.
    is_trial: bool = False


def create_shuffled_sampler(row_count: int, batch_size: int, rng: np.random.Generator) -> Callable[[int], list[int]]:
    """Return a function from step index to shuffled rows, for objectives that need no padding."""
    rows = rng.permutation(row_count).tolist()
    return lambda step: rows[step * batch_size : (step + 1) * batch_size]


def configure_device(device: Device) -> None:
    initialize_device(device)
    if device.is_gpu:
        # Atomic additions in backward kernels would make a resumed run differ from an uninterrupted one.
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def start_accelerator(device: Device, spec: LoopSpec, request: StepRequest[object, object]) -> Accelerator:
    configure_device(device)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if world_size > 1:
        # A file rendezvous needs no port, so two runs on one host cannot collide.
        assert request.rendezvous_path
        backend = "nccl" if device.is_gpu else "gloo"
        torch.distributed.init_process_group(
            backend, request.rendezvous_path.as_uri(), world_size=world_size, rank=rank
        )
    half_precision = "fp16" if device.is_gpu and not torch.cuda.is_bf16_supported(including_emulation=False) else "bf16"
    is_mixed = spec.precision == "auto" and describe_hardware(device)[1]
    accelerator = Accelerator(
        cpu=not device.is_gpu,
        mixed_precision=half_precision if is_mixed else "no",
        # Some parameters get no gradient: always (XLNet's mask_emb), or in some steps (LayerDrop).
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=True)],
    )
    if accelerator.num_processes != world_size:
        raise SentmillError(f"Only {accelerator.num_processes} of {world_size} training processes joined.")
    torch.manual_seed(spec.seed)
    return accelerator


def run_training_loop(
    accelerator: Accelerator,
    objective: Objective,
    spec: LoopSpec,
    schedule: Schedule,
    request: StepRequest[object, object],
    progress: ProgressReporter,
) -> Json:
    """Train `objective.network`, restore its best weights, and return the training metadata."""
    directory, checkpoint = request.scratch, None if schedule.is_trial else request.files.get("checkpoint")
    with _translate_failures(0):
        runner = StepRunner(accelerator, objective, request.micro_batch_size)
        components = objective.network, runner.optimizer, accelerator.scaler
        training_state = load_checkpoint(checkpoint, *components) if checkpoint else TrainingState()
    steps_per_epoch = math.ceil(objective.row_count / spec.batch_size)
    steps = schedule.epochs * steps_per_epoch
    readback_steps = _READBACK_STEPS if accelerator.device.type == "cuda" else 1
    saved_at = time.monotonic()
    get_batch = None
    while training_state.step < steps and training_state.stale_epochs < spec.patience:
        epoch, first_position = divmod(training_state.step, steps_per_epoch)
        started = time.monotonic()
        if first_position == 0 or not get_batch:
            get_batch = objective.create_epoch_sampler(spec.batch_size, np.random.default_rng([spec.seed, epoch]))
        results = []
        for position in range(first_position, min(first_position + readback_steps, steps_per_epoch)):
            step, batch = epoch * steps_per_epoch + position, get_batch(position)
            learning_rate = schedule.learning_rate * _compute_learning_rate_factor(step, steps)
            with _translate_failures(step):
                results.append(runner.run_step(batch, learning_rate, [spec.seed, epoch, position]))
            training_state.rows += len(batch)
            if time.monotonic() - started >= min(_READBACK_SECONDS, spec.checkpoint_seconds):
                break
        _record_results(training_state, results, uses_scaler=accelerator.scaler is not None)
        training_state.seconds += time.monotonic() - started
        if schedule.is_trial:
            progress(training_state.step / steps)
            continue
        progress(
            training_state.step / steps,
            step=training_state.step,
            steps=steps,
            loss=round(training_state.epoch_loss / (position + 1), 4),
        )
        if position + 1 == steps_per_epoch:
            with _translate_failures(training_state.step):
                epoch_metrics = training_state.record_epoch(objective.validate(), steps_per_epoch, objective.network)
            formatted_metrics = ", ".join(
                f"{name.replace('_', ' ')} {value:.4f}" for name, value in epoch_metrics.items()
            )
            note = f"Epoch {epoch + 1} of {schedule.epochs}: {formatted_metrics}"
            progress.send_event(Note(note, {"history": training_state.history}))
        is_checkpoint_due = time.monotonic() - saved_at >= spec.checkpoint_seconds and training_state.step < steps
        if (is_checkpoint_due or progress.checkpoint_requested.is_set()) and accelerator.is_main_process:
            progress.checkpoint_requested.clear()
            path = save_checkpoint(directory / f"checkpoint-{training_state.step}", *components, training_state)
            progress.send_event(CheckpointSaved(path, training_state.step))
            saved_at = time.monotonic()
    with torch.no_grad():
        for name, weight in get_trainable_weights(objective.network).items():
            weight.copy_(training_state.best_weights.get(name, weight))
    return {
        "epochs": len(training_state.history),
        "best_epoch": len(training_state.history) - training_state.stale_epochs,
        "learning_rate": schedule.learning_rate,
        "processes": accelerator.num_processes,
        "mixed_precision": accelerator.mixed_precision,
        "cuda_graphs": runner.graph_count,
        "rows_per_second": round(training_state.rows / (training_state.seconds or 1), 1),
    }


def _record_results(training_state: TrainingState, results: list[torch.Tensor], uses_scaler: bool) -> None:
    """Read each step's loss and gradient norm from the device, and fail at the first that is not finite."""
    for loss, gradient_norm in torch.stack(results).tolist():
        with _translate_failures(training_state.step):
            # Under fp16 an overflowing gradient is routine: the scaler skips that step.
            if not math.isfinite(loss) or not (uses_scaler or math.isfinite(gradient_norm)):
                raise FloatingPointError
        training_state.step += 1
        training_state.epoch_loss += loss


def _compute_learning_rate_factor(step: int, steps: int) -> float:
    """Return the learning-rate multiplier at `step`: linear warm-up over 10% of `steps`, then linear decay."""
    warm_up_steps = _WARM_UP_FRACTION * steps
    return min(1.0, (step + 1) / warm_up_steps, (steps - step) / (steps - warm_up_steps))


@contextmanager
def _translate_failures(step: int) -> Iterator[None]:
    checkpoint_note = "The last checkpoint, if one was made, is kept"
    try:
        yield
    except FloatingPointError:
        raise SentmillError(
            f"The loss became NaN at step {step + 1}. {checkpoint_note}. Train again with a lower --learning-rate, "
            "or with --precision fp32."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "allocate memory" not in str(error):
            raise
        raise SentmillError(
            f"Out of memory at step {step + 1}. {checkpoint_note}: free some memory and resume the job, "
            "or train again with a lower --batch-size or --max-length."
        ) from None
