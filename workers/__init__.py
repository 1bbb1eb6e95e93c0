"""Worker start-up, isolation, leases, scaling, the scheduler and the private Redis."""
