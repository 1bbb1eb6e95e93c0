"""Two products and the masked softmax between them."""
