"""The process that compiles and verifies a session's model: a pickled `Job` in, a `Record` out.

It is a process of its own, so that the compiler's imports, memory and faults stay out of the
user's program.
"""

import pickle
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnx import TensorProto, helper

from graphkiln.api import capture_request
from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline import stages
from graphkiln.pipeline.formats.onnx.files import external_files, read_model
from graphkiln.pipeline.formats.onnx.sessions import gist
from graphkiln.pipeline.formats.sources import load_source
from graphkiln.pipeline.request.request import Request
from graphkiln.pipeline.verify.stage import verify_file
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.runtime import read_description
from graphkiln.runtime.errors import GraphKilnError, ModelError, UnreachableError
from graphkiln.runtime.frameworks.onnx_runtime import load_session
from graphkiln.session.record import Argument, Job, Record
from graphkiln.store import DamagedError, Store, open_store, pins

_PASSING_ERRORS = (DamagedError, MemoryError, OSError, UnreachableError)
"""They say nothing about the model, so they are no refusal for the cache to keep."""


def examine(job: Job, store: Store) -> Record:
    try:
        request, captured = capture_request(str(job.model), resolve_options(), store)
    except ModelError as error:
        return Record(error.message, files=dict.fromkeys(_external_names(job.model)))
    source = load_source(request.source, store)
    record = Record(model=source.model, files={**source.files}, mode=captured.mode)
    try:
        record = _with_interface(record, job.model, request, store)
        return _with_artefact(record, request, job.feeds, store.restricted(request.mode))
    except _PASSING_ERRORS:
        raise
    except Exception as error:  # Even a fault of the compiler's must leave a working session.
        return replace(record, refusal=_explain(error))


def _external_names(model: Path) -> list[str]:
    with suppress(GraphKilnError):
        return external_files(memoryview(model.read_bytes()), model.name)
    return []


def _with_interface(record: Record, path: Path, request: Request, store: Store) -> Record:
    """Ask ONNX Runtime, whose outputs' shapes are those that it infers."""
    session = load_session(path, (), 1, {}, optimise=True)
    record = replace(record, inputs=_arguments(session.get_inputs()))
    graph = read_model(load_source(request.source, store), store).graph
    return replace(
        record,
        outputs=_arguments(session.get_outputs()),
        overridable=_arguments(session.get_overridable_initializers()),
        initializers=[tensor.name for tensor in graph.initializer],
        probe=_probe(record.dimensions).hex(),
    )


def _with_artefact(
    record: Record, request: Request, feeds: dict[str, Any] | None, store: Store
) -> Record:
    result = stages.run_request(replace(request, verify=feeds is None), store)
    choices = read_description(store.path(result.artefact)).choices
    record = replace(record, problems=sorted({choice.problem for choice in choices}))
    if feeds is None:
        verified = Verdict.of(result.findings).verified
        return replace(record, artefact=result.artefact, verified=verified)
    source = load_source(request.source, store)
    verdict = verify_file(store.path(result.artefact), source, store, feeds, None)
    if not verdict.verified:
        return replace(record, refusal=f"it cannot be verified: {verdict.reason}")
    return replace(record, artefact=result.artefact, verified=True)


def _arguments(arguments: Any) -> list[Argument]:
    return [(argument.name, argument.type, argument.shape) for argument in arguments]


def _probe(dimensions: list[str]) -> bytes:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, dimensions)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "probe", [x], [y])
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    return model.SerializeToString()


def _explain(error: Exception) -> str:
    return error.message if isinstance(error, GraphKilnError) else gist(error) or repr(error)


def main(answer: Path) -> None:
    job: Job = pickle.load(sys.stdin.buffer)  # From the session that started this process.
    store = open_store(str(job.store))
    try:
        answer.write_bytes(pins.run_held(store, lambda: examine(job, store)).encode())
    except _PASSING_ERRORS as error:
        sys.exit(_explain(error))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
