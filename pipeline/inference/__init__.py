"""The sweep, which finds each value's type and shape, and folds constants."""
