"""GraphKiln compiles neural networks into verified native models for CPUs."""
