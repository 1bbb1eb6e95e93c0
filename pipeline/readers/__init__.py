"""Reading one version of users' files, wherever they are: on a disk, the web, the Hub or S3."""

from graphkiln.pipeline.readers.file import File
from graphkiln.pipeline.readers.reading import Reading, read_alone, read_together

__all__ = ["File", "Reading", "read_alone", "read_together"]
