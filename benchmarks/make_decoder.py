"""Export distilgpt2 with past keys and values as inputs: python -m benchmarks.make_decoder

It needs the corpus's tools (requirements-corpus.txt).
"""

import onnx
import torch
import transformers
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from benchmarks.corpus import FOLDER


class Decoder(torch.nn.Module):
    def __init__(self, net: torch.nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, past: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.net(input_ids, attention_mask=attention_mask, past_key_values=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def main() -> None:
    net = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    config, free = net.config, torch.export.Dim.DYNAMIC
    names = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    past = [torch.zeros(2, config.n_head, 5, config.n_embd // config.n_head) for _ in names]
    program = torch.onnx.export(
        Decoder(net).eval(),
        (torch.ones(2, 3, dtype=torch.int64), torch.ones(2, 8, dtype=torch.int64), past),
        input_names=["input_ids", "attention_mask", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({0: free, 1: free}, {0: free, 1: free}, [{0: free, 2: free}] * len(names)),
        opset_version=20,
        verbose=False,
    )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Node metadata holds local file paths.
    FOLDER.mkdir(parents=True, exist_ok=True)
    onnx.save(program.model_proto, FOLDER / "distilgpt2-decoder.onnx")


if __name__ == "__main__":
    main()
