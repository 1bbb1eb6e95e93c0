"""Where a job's model goes in an output folder."""

import re
from functools import lru_cache

from graphkiln.tasks.records.jobs import Spec

REPORT = "report.json"
MOST_NAME_BYTES = 200

_UNSAFE = re.compile(r'[\x00-\x1f\x7f%/\\<>:"|?*]|^\.|(?i:(?<=^report)\.(?=json$))')


@lru_cache(1024)  # A batch has the same few names in many jobs.
def path_part(name: str) -> str:
    """Percent-encode whatever could make a name mean something else to a file system."""
    return _UNSAFE.sub(lambda found: f"%{ord(found[0]):02X}", name)


def file_of(spec: Spec) -> str:
    return f"{path_part(spec.model)}/{path_part(spec.variant)}.kiln"
