"""ATC's pre-check: can each operator be compiled? The answer has check_result.json's layout."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

from graphkiln.pipeline import stages
from graphkiln.pipeline.formats.conversions import load_converted
from graphkiln.pipeline.formats.table import read_signature
from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Request
from graphkiln.runtime.errors import BuildError, GraphKilnError, ModelError
from graphkiln.store import Store

_UNSUPPORTED_TYPE, _BAD_PARAMETER = 1, 2

_Causes = list[dict[str, Any]]


def report(location: str, request: Request, store: Store) -> dict[str, Any]:
    """Run the stages up to placement, and lay a failure on the nodes that it names."""
    options = Options.model_validate(request.options)
    ops = read_signature(load_converted(request.source, store), store, options).ops
    try:
        stages.run_until("placement", request, store)
    except (ModelError, BuildError) as error:
        return failed_report(location, error, ops)
    return _layout(location, ops, {}, [])


def failed_report(
    location: str, error: GraphKilnError, ops: Mapping[str, str] | None = None
) -> dict[str, Any]:
    code = _UNSUPPORTED_TYPE if isinstance(error, BuildError) else _BAD_PARAMETER
    causes = defaultdict(list)
    for line in error.message.splitlines():  # Each is about the first node that it quotes.
        if quoted := re.search("'([^']*)'", line):
            causes[quoted[1]].append({"code": code, "message": line.strip()})
    return _layout(location, ops or {}, causes, [{"code": code, "message": error.message}])


def _layout(
    location: str, ops: Mapping[str, str], by_node: Mapping[str, _Causes], causes: _Causes
) -> dict[str, Any]:
    nodes = [{"name": name, "type": op, **_outcome(by_node.get(name))} for name, op in ops.items()]
    failed = len(ops.keys() & by_node.keys())
    return {
        "name": PurePosixPath(locations.shown(location)).stem,
        **_outcome(causes),
        "total": len(ops),
        "pass": len(ops) - failed,
        "fail": failed,
        "op": nodes,
    }


def _outcome(causes: _Causes | None) -> dict[str, Any]:
    return {"result": "failed", "cause": causes} if causes else {"result": "success"}
