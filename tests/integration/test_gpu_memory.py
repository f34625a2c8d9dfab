"""The engines that GPUs use, run on the CPU, with `torch.OutOfMemoryError` injected above a token capacity."""

import numpy as np
import pytest
import torch

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.tokenization.windows import Batch
from sentmill.jobs.inference.torch.engine import TorchEngine
from sentmill.jobs.inference.torch.packed_engine import PackedEngine
from sentmill.jobs.inference.torch.recurrent_engine import TorchThoughtEngine
from sentmill.jobs.models.architectures import get_architecture
from sentmill.jobs.models.config import read_model_config
from tests.support.skipthought import save_skip_thought

CPU = Device("cpu", 1)
IDS = np.random.default_rng(0).integers(5, 30, (21, 10), np.int32)
BATCH = Batch(np.arange(len(IDS)), IDS, np.zeros_like(IDS))


@pytest.mark.parametrize("kind", ["transformer", "packed", "skip-thought"])
def test_a_batch_that_exceeds_memory_is_halved_until_it_fits(tiny_models, tmp_path, kind):
    model_config = read_model_config(
        save_skip_thought(tmp_path / "m")[0] if kind == "skip-thought" else tiny_models.encoder(), "m"
    )
    engine = {
        "transformer": lambda: TorchEngine(model_config, CPU, "fp32", uses_types=True),
        "packed": lambda: PackedEngine(model_config, get_architecture(model_config), CPU, "fp32"),
        "skip-thought": lambda: TorchThoughtEngine(model_config, CPU, "fp32"),
    }[kind]()
    [(_, expected)] = engine.run([BATCH], 0)
    forward = engine._forward

    def forward_within_capacity(batches, prompt_length):
        if sum(batch.ids.size for batch in batches) > token_capacity:
            raise torch.OutOfMemoryError
        return forward(batches, prompt_length)

    engine._forward = forward_within_capacity
    token_capacity = 40
    [(rows, halved)] = engine.run([BATCH], 0)
    assert rows.tolist() == BATCH.rows.tolist()
    assert halved == pytest.approx(expected, abs=1e-5)
    assert engine.tokens_per_batch <= token_capacity
    token_capacity = 9
    with pytest.raises(MemoryError, match="cannot fit one text"):
        list(engine.run([BATCH], 0))
