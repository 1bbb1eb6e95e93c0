from tests.source_harness import bucket, hub, no_pauses, site

__all__ = ["bucket", "hub", "no_pauses", "site"]
