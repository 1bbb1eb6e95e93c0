"""Decoding the text files that people write: manifests and configuration files."""

import json


def decode_text(content: bytes) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte-order mark.

    A comment saved in a legacy encoding does no harm; a name so saved will not be found.
    The first bytes decide: statistical detectors such as chardet misread short files.
    """
    return content.decode(json.detect_encoding(content), "replace")
