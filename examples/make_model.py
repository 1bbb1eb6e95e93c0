"""Write the small image classifier that the manual's examples use, and an input for it.

The files are net.onnx and inputs.npz, in the current folder. The weights are random.
"""

import numpy as np
import onnx

NETWORK = """
    <ir_version: 10, opset_import: ["": 21]>
    net (float[batch, 3, 32, 32] image) => (float[batch, 10] logits) {
        [conv] features = Conv <pads = [1, 1, 1, 1]> (image, filters, bias)
        [relu] active = Relu(features)
        [pool] means = GlobalAveragePool(active)
        [flatten] rows = Flatten(means)
        [dense] logits = Gemm(rows, matrix)
    }
"""
WEIGHTS = {"filters": (16, 3, 3, 3), "bias": (16,), "matrix": (16, 10)}

random = np.random.default_rng(0)
model = onnx.parser.parse_model(NETWORK)
for name, shape in WEIGHTS.items():
    weight = random.standard_normal(shape, np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
onnx.save(model, "net.onnx")
np.savez("inputs.npz", image=random.standard_normal((2, 3, 32, 32), np.float32))
print("Wrote net.onnx and inputs.npz.")
