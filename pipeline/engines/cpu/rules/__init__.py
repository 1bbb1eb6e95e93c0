"""The CPU's fusion rules. Each sees the whole graph in turn, as the earlier ones have left it."""

from graphkiln.pipeline.engines.cpu.rules import (
    attention,
    between_layers,
    convolution,
    convolution_chains,
    linear,
    quantized_convolution,
    written_out,
)

RULES = (
    # Operators that are written out come first, before a product takes one of their nodes.
    written_out.group_normalization,
    written_out.log_softmax,
    attention.attention,
    # These leave the conversions of bytes next to the nodes that can take them in.
    between_layers.qlinear_as_conversions,
    between_layers.unsigned_bytes,
    between_layers.picked_bytes,
    # The rules for floats would take these products too, and leave their inputs dequantized.
    quantized_convolution.quantized_convolution,
    quantized_convolution.qlinear_convolution,
    quantized_convolution.product_as_quantized_convolution,
    quantized_convolution.add_into_quantized_convolution,
    quantized_convolution.table_into_quantized_convolution,
    linear.quantized_linear,
    linear.row_quantized_linear,
    linear.rescaled_integer_linear,
    linear.linear,
    # After those, so that a table takes no conversion that a product could do in its kernel.
    between_layers.byte_table,
    # A convolution grows in the order in which its parts run: no fold can follow an epilogue.
    convolution.pad_into_convolution,
    convolution.narrow_weights_into_convolution,
    convolution.affine_into_convolution,
    convolution.epilogue_into_convolution,
    convolution_chains.convolution_chains,  # Joins layers that are fully grown.
    linear.merged_linears,  # Merges products by their epilogues, so those must be known.
    linear.tied_embedding,  # Needs the matrix as it will be packed, which merging changes.
)
