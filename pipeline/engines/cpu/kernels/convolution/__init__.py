"""Direct and depthwise convolutions, and chains of them."""
