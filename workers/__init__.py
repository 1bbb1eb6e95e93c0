"""The processes of a farm: workers, their isolated stages, the scheduler and the private Redis."""
