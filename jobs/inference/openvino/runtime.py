"""The one place that imports OpenVINO, which reports usage over the network unless told not to beforehand."""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Kernels are compiled for each batch shape, at about a megabyte each, and a large file has thousands of shapes.
# Batches come sorted by length, so only the last few kernels are worth keeping.
KERNEL_CACHE_SIZE = "64"
os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] = KERNEL_CACHE_SIZE

import openvino as ov  # noqa: E402
import openvino.opset14 as op  # noqa: E402

__all__ = ["KERNEL_CACHE_SIZE", "op", "ov"]
