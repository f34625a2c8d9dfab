import subprocess
import sys

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

# A fresh interpreter, because importing ml_dtypes registers bfloat16 for the whole process.
SCRIPT = """
import sys
from pathlib import Path
from sentmill.jobs.inference.weights import Weights
for directory in sys.argv[1:]:
    print(Weights(Path(directory))["weight"].tolist(), "ml_dtypes" in sys.modules)
"""


def test_only_bfloat16_weights_import_ml_dtypes(tmp_path):
    directories = [tmp_path / "fp16", tmp_path / "bf16"]
    for directory, dtype in zip(directories, (np.float16, ml_dtypes.bfloat16), strict=True):
        directory.mkdir()
        save_file({"weight": np.array([1.5, -2], dtype)}, directory / "model.safetensors")
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, *directories], text=True)
    assert output.splitlines() == ["[1.5, -2.0] False", "[1.5, -2.0] True"]
