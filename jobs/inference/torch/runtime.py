"""What the torch engines share: device setup, asynchronous copies, and splitting batches that fail."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from sentmill.jobs.inference.device import Device, Precision
from sentmill.jobs.inference.engine import BatchOutput
from sentmill.jobs.inference.tokenization.ragged import Indices
from sentmill.jobs.inference.tokenization.windows import Batch

_DTYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
# Forward passes that the host queues before it waits for the oldest one's output.
_QUEUE_DEPTH = 2


def describe_hardware(device: Device) -> tuple[str, bool]:
    """Return the device's name, and whether half precision is faster on it than fp32."""
    if device.is_gpu:
        return torch.cuda.get_device_name(device.name), True
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})", torch.cpu._is_avx512_bf16_supported()


def initialize_device(device: Device) -> None:
    torch.set_num_threads(device.threads)
    if device.is_gpu:
        torch.cuda.set_device(device.name)  # Otherwise pinned memory would open a context on the first GPU.
        torch.backends.cuda.enable_cudnn_sdp(False)  # It compiles a kernel for each batch shape.
        torch.backends.cudnn.allow_tf32 = False  # fp32 is the reference that half precision is checked against.


class TorchEngineBase:
    tokens_per_batch: int
    # Whether one forward pass takes batches of different lengths.
    _packs_batches = False
    _appends_features = False

    def __init__(self, device: Device, precision: Precision) -> None:
        initialize_device(device)
        half = torch.float16 if device.is_gpu else torch.bfloat16
        self._device, self._dtype = torch.device(device.name), torch.float32 if precision == "fp32" else half
        self.name = f"{'cuda' if device.is_gpu else 'torch'}-{_DTYPE_NAMES[self._dtype]}"

    def with_features(self) -> Self:
        """Return an engine with the same weights, whose output is a classifier's logits and its last layer's input."""
        engine = copy(self)
        engine._appends_features = True
        return engine

    def run(self, batches: Iterable[Batch], prompt_length: int) -> Iterator[BatchOutput]:
        pending: deque[tuple[Indices, Callable[[], Any]]] = deque()
        for group in self._group_batches(batches):
            with torch.inference_mode():
                outputs = self._forward_with_splitting(group, prompt_length)
            pending.append((np.concatenate([batch.rows for batch in group]), _start_copy_to_host(outputs)))
            if len(pending) > _QUEUE_DEPTH:
                rows, finish_copy = pending.popleft()
                yield rows, finish_copy()
        for rows, finish_copy in pending:
            yield rows, finish_copy()

    def _forward(self, batches: list[Batch], prompt_length: int) -> torch.Tensor:
        """Return one float32 row for each window, in order. There is one batch unless `_packs_batches`."""
        raise NotImplementedError

    def _copy_to_device(self, array: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor

    def _group_batches(self, batches: Iterable[Batch]) -> Iterator[list[Batch]]:
        group: list[Batch] = []
        for batch in batches:
            if group and (not self._packs_batches or _count_tokens([*group, batch]) > self.tokens_per_batch):
                yield group
                group = []
            group.append(batch)
        if group:
            yield group

    def _forward_with_splitting(self, batches: list[Batch], prompt_length: int) -> torch.Tensor:
        """Retry a failed pass in halves: the GPU may be full, or the model may reject this mix of windows.

        BART, for one, requires the same number of `</s>` tokens in every window of a batch.
        """
        is_single_window = len(batches) == 1 and len(batches[0].rows) == 1
        try:
            return self._forward(batches, prompt_length)
        except torch.OutOfMemoryError as error:
            if is_single_window:
                # A crash, so that a new child without other jobs' models tries again.
                raise MemoryError("the GPU cannot fit one text; free some of its memory, or use --pool cpu") from error
            self.tokens_per_batch = min(self.tokens_per_batch, _count_tokens(batches) // 2)
        except (ValueError, RuntimeError):
            if is_single_window:
                raise
        # Outside the handler, whose traceback references the failed attempt's tensors.
        batches = batches if len(batches) > 1 else batches[0].split_in_half()
        halves = batches[: len(batches) // 2], batches[len(batches) // 2 :]
        return torch.cat([self._forward_with_splitting(half, prompt_length) for half in halves])


def _count_tokens(batches: list[Batch]) -> int:
    return sum(batch.ids.size for batch in batches)


def _start_copy_to_host(tensor: torch.Tensor) -> Callable[[], Any]:
    """Return a function that waits for the copy, and returns it as a NumPy array."""
    if not tensor.is_cuda:
        return tensor.numpy
    copy, event = tensor.to("cpu", non_blocking=True), torch.cuda.Event(blocking=True)
    event.record()

    def finish_copy() -> Any:
        event.synchronize()
        return copy.numpy()

    return finish_copy
