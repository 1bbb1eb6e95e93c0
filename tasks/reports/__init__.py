"""What comes out of a batch: its documents and its folder of models."""
