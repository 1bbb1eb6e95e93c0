import numpy as np
from onnx.reference import ReferenceEvaluator

from graphkiln.pipeline.ops.gguf import FORMATS
from tests.contrib_harness import codes
from tests.ops_harness import model_of
from tests.support import build


def test_every_format_decodes_as_onnx_defines_it():
    inputs = ", ".join(f"uint8[{6 * size}] {name}" for name, (_, size, _) in FORMATS.items())
    body = "\n".join(
        f'y_{name} = DequantizePacked<format="gguf:{name}", shape=[3,{2 * elements}]>({name})'
        for name, (elements, _, _) in FORMATS.items()
    )
    model = model_of(inputs, body, opset=29)
    feeds = {name: codes(np.uint8, 6 * size) for name, (_, size, _) in FORMATS.items()}
    feeds["mxfp4"][[0, 17]] = 0, 255
    with build(model) as compiled, np.errstate(all="ignore"):
        got, wanted = compiled.run(feeds), ReferenceEvaluator(model).run(None, feeds)
    for (name, y), expected in zip(got.items(), wanted, strict=True):
        np.testing.assert_allclose(y, expected, rtol=1e-6, err_msg=name)
