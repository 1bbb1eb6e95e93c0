"""Products of matrices that are packed on each run."""
