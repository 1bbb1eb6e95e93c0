"""Products, convolutions and attention with bfloat16 operands and fp32 sums."""
