from tests.source_harness import hub, no_pauses

__all__ = ["hub", "no_pauses"]
