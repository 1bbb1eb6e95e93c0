"""A *variant* is what a trial builds: a request as JSON, and where its calibration is stored.

A calibration can be of hundreds of kilobytes, which is too much for each trial's arguments.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphkiln.pipeline.request.request import Request
from graphkiln.store import Key, Store

Json = dict[str, Any]


def request_of(variant: Json, store: Store) -> Request:
    request = Request(**variant["request"])
    return replace(request, options=with_ranges(request.options, variant.get("ranges"), store))


def with_ranges(
    options: Mapping[str, Any], ranges: tuple[Key, Sequence[str]] | None, store: Store
) -> Json:
    """Add a stored calibration, without some nodes, beneath the ranges that the user gave."""
    if ranges is None:
        return dict(options)
    measured, unused = json.loads(store.get(ranges[0])), set(ranges[1])
    used = {name: entry for name, entry in measured.items() if name not in unused}
    merged = used | options.get("activation_ranges", {})
    return {**options, "activation_ranges": dict(sorted(merged.items()))}
