"""The records of batches, jobs and workers."""
