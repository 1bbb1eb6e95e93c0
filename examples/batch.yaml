# A sentence encoder from the Hugging Face Hub, in three shape profiles, each timed beside
# ONNX Runtime:
#
#     graphkiln submit examples/batch.yaml -o out
defaults:
  targets: [host]
  precisions: [fp32]
  measure: true

models:
  - path: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    name: minilm
    profiles:
      query:     # One fixed shape.
        dims: {batch_size: 1, sequence_length: 32}
      passage:   # Two gears in one file, chosen by the input's shape.
        dims: {batch_size: [1, 4], sequence_length: 128}
      any:       # Every shape within these ranges.
        dims: {batch_size: 1..32, sequence_length: 1..512}
