"""Replay a training step as a CUDA graph. For a small batch, launching kernels takes far longer than running them."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from sentmill.jobs.core.progress import GraphCaptureError

Tensors = dict[str, torch.Tensor]


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without host synchronization, which on CUDA requires pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    output: torch.Tensor


class GraphCache:
    """Runs `function` eagerly for the first batch of each shape, as warm-up, and as a CUDA graph for later ones.

    A replay launches the same kernels and reads the current seed, so both modes give identical results. The graphs
    share one memory pool: `function` must keep no tensor that it allocates, except during warm-up.
    """

    def __init__(self, function: Callable[[Tensors], torch.Tensor], device: torch.device) -> None:
        self._function, self._device = function, device
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._seen_shapes: set[tuple[torch.Size, ...]] = set()
        self._graphs: dict[tuple[torch.Size, ...], _CapturedGraph] = {}

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    def run_batch(self, batch: Tensors) -> torch.Tensor:
        """`batch` is in host memory."""
        shapes = tuple(tensor.shape for tensor in batch.values())
        if shapes not in self._seen_shapes:
            self._seen_shapes.add(shapes)
            return self._function({name: copy_to_device(tensor, self._device) for name, tensor in batch.items()})
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture_graph(batch)
        captured = self._graphs[shapes]
        for name, tensor in batch.items():
            captured.inputs[name].copy_(tensor.pin_memory(), non_blocking=True)
        captured.graph.replay()
        return captured.output.clone()

    def _capture_graph(self, batch: Tensors) -> _CapturedGraph:
        inputs = {name: torch.empty_like(tensor, device=self._device) for name, tensor in batch.items()}
        graph = torch.cuda.CUDAGraph()
        try:
            with torch.cuda.graph(graph, self._memory_pool):
                output = self._function(inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise GraphCaptureError(str(error)) from error
        return _CapturedGraph(graph, inputs, output)
