"""`slim.py EXPORT EXPECTED` runs all of preset:tiny. The first run saves its results; later runs must match them."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

from csaport.runtime import Model, Stack

stack, model, expected_path = Stack(sys.argv[1]), Model(sys.argv[1]), Path(sys.argv[2])
x, outputs = np.random.default_rng(0).standard_normal((1, 310, 128), np.float32), []
for start, end in [(0, 300), (300, 301), (301, 302), (302, 310)]:
    outputs += [stack.run(layer, x[:, start:end]) for layer in stack.layers]
    stack.save_state(expected_path.with_suffix(".state"))
    stack.load_state(expected_path.with_suffix(".state"))
results = {"layers": np.concatenate(outputs, 1), "logits": model.run([range(2, 22)], all_logits=True)}
if expected_path.exists():
    for name, expected in np.load(expected_path).items():
        error = (np.linalg.norm(results[name] - expected, axis=-1) / np.linalg.norm(expected, axis=-1)).max()
        print(f"ONNX Runtime {onnxruntime.__version__}: the largest relative error of the {name} is {error:.1e}")
        assert error < 1e-5
else:
    np.savez(expected_path, **results)
