"""The compiler: pure functions from stored inputs to stored outputs."""
