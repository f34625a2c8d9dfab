import numpy as np

from sentmill.jobs.inference.device import Device
from sentmill.jobs.inference.openvino.engine import compile_graph, get_weight_limit
from sentmill.jobs.inference.openvino.nodes import build_int8_layers, convert_to_matrix
from sentmill.jobs.inference.openvino.quantization import QuantizationGrid
from sentmill.jobs.inference.openvino.runtime import op, ov


def test_extreme_inputs_do_not_saturate_the_partial_sums():
    random, weight_limit = np.random.default_rng(0), get_weight_limit()
    layer = random.normal(size=(48, 64)).astype(np.float32), np.zeros(48, np.float32)
    grid = QuantizationGrid(*(np.full(64, value, np.float32) for value in (0, 1, 0)))
    parameter = op.parameter([-1, 64], np.float32)
    [output] = build_int8_layers(parameter, [layer], grid, weight_limit)
    compiled = compile_graph(ov.Model([convert_to_matrix(output)], [parameter]), Device("cpu", 1), bf16=False)
    inputs = random.choice(np.float32([0, 255]), (200, 64))
    integers, scale, _ = grid.quantize(*layer, weight_limit)
    assert abs(integers).max() > 100
    np.testing.assert_allclose(compiled(inputs)[0], inputs @ (integers * scale).T, atol=0.01)
