"""Compiling one model in this process, with no server."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from graphkiln.atc.resolve import resolve_options
from graphkiln.files import check_destination, writing
from graphkiln.pipeline import bank, lookups, stages
from graphkiln.pipeline.captures import Captured, Inputs, capture_inputs
from graphkiln.pipeline.cpu_kind import cpu_kind
from graphkiln.pipeline.delivery import FUSION_REPORT, deliver, original_files
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.formats.conversions import load_converted
from graphkiln.pipeline.formats.sources import capture, load_source
from graphkiln.pipeline.formats.table import find_format, read_signature
from graphkiln.pipeline.head_start import HeadStart
from graphkiln.pipeline.options.parse import Resolved
from graphkiln.pipeline.options.stage import find_faults
from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.request.faults import options_error
from graphkiln.pipeline.request.metrics import checked_metric
from graphkiln.pipeline.request.options import Options
from graphkiln.pipeline.request.request import Findings, Request
from graphkiln.pipeline.trials.results import Progress
from graphkiln.pipeline.verify.data import Data, capture_data
from graphkiln.pipeline.verify.verdict import Verdict
from graphkiln.replay import Replay
from graphkiln.runtime.checksum import file_sha256
from graphkiln.runtime.errors import GraphKilnError, RequestError
from graphkiln.store import Key, Store, open_store, pins
from graphkiln.tasks.units import show_speed

Location = str | os.PathLike[str]

_IDLE_DATA = "The data has no effect on a model that is neither verified nor tuned."
_log = logging.getLogger("graphkiln")


@dataclass(frozen=True)
class Built:
    path: Path
    sha256: str
    cached: bool  # No compile stage ran.
    verdict: Verdict
    notes: tuple[str, ...]  # What was accepted but had no effect.
    speed: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None


def compile(
    model: Location,
    output: Location | None = None,
    *,
    shapes: Mapping[str, Sequence[int | str] | str] | None = None,
    dims: Mapping[str, int | Sequence[int] | str] | None = None,
    target: str | None = None,
    precision: str | None = None,
    options: Mapping[str, Any] | None = None,
    ge: Mapping[str, Mapping[str, Any]] | None = None,
    data: Data | None = None,
    tolerance: float | None = None,
    metric: str | None = None,
    verify: bool = True,
    measure: bool = False,
    tune: bool | None = None,
    fallback: bool | None = None,
    replay: Location | None = None,
) -> Path:
    """Compile a model into a .kiln file, and return the file's path.

    Args:
        model: An ONNX, TensorFlow, PyTorch or Keras model, at a path or a URL. hf://OWNER/NAME is
            a transformers model on the Hub, and hf://OWNER/NAME/FILE one file there.
        output: By default the model's name with .kiln, in the current folder.
        shapes: Shapes by input name; -1 leaves a dimension as it is.
        dims: Free dimensions by name: a size, a list of gears, or a range such as "1..512".
            Any that is not given stays dynamic.
        target: The CPU to compile for; by default host.
        precision: How weights are stored and multiplied: fp32 (the default), bf16x3, fp16, bf16,
            int8, mixed_fp16 or mixed_bf16. With data and a tolerance, auto picks for each node.
        options: Any that `graphkiln options` lists.
        ge: GraphEngine's options by scope: build, global, session and graph.
        data: Inputs to verify with, every row on its own: an .npz file, or arrays by name.
            Others are generated.
        tolerance: The largest error allowed. The file remembers it. With a narrow precision, the
            nodes that break it are kept in fp32.
        metric: How the error is measured: max (the default), cosine or top1.
        verify: Compare the result with the source model before writing it.
        measure: Time the result beside the source's runtime, and log that as information.
        tune: Time the kernels' candidates, and keep the winners in the bank for every later build.
        fallback: Let the source framework run the nodes that cannot be compiled; on by default.
        replay: A .kiln file, or its `inspect --json` as a .json file. Its options, tolerance, plan
            and kernels are used with no search, which gives the same bytes from the same source.

    Raises:
        GraphKilnError: The request, the model or the result is wrong. Nothing is written.
    """
    earlier = Replay.read(None if replay is None else Path(_location(replay, "replay")))
    resolved = resolve_options(
        shapes=shapes,
        dims=dims,
        target=target,
        precision=precision,
        fallback=fallback,
        tune=tune,
        options=options,
        beneath=earlier.options,
        ge=ge,
        strict=False,
        honoured=("store", "cache"),
    )
    earlier.check_precision(resolved.options)
    accepted = earlier.keywords(tolerance, metric)
    built = build(model, output, resolved, data=data, verify=verify, measure=measure, **accepted)
    for note in (*resolved.notes, *built.notes):
        warnings.warn(note, stacklevel=2)
    if verify and not built.verdict.verified:
        warnings.warn(f"{built.path} is {built.verdict}.", stacklevel=2)
    elif verify:
        _log.info("%s is %s.", built.path, built.verdict)
    if built.speed:
        _log.info("%s takes %s.", built.path, show_speed(built.speed))
    return built.path


def build(
    model: Location,
    output: Location | None,
    resolved: Resolved,
    *,
    data: Data | None = None,
    tolerance: float | None = None,
    metric: str | None = None,
    verify: bool = True,
    measure: bool = False,
    replayed: str | None = None,
    announce: Callable[[str], None] = lambda name: None,
    progress: Progress = lambda done, total: _log.info("%d of %d trials are done.", done, total),
) -> Built:
    """Do the work of `compile`, calling `announce` as the capture and then each stage starts.

    `replayed` is the digest of the source for which the options were recorded, if they were.
    """
    location = _location(model, "model")
    path = (
        _default_output(location)
        if output is None
        else locations.local(_location(output, "output"))
    )
    options = Options.model_validate(resolved.options)
    check_destination(path, locations.local(location))
    metric = checked_metric(metric, tolerance)

    def work(store: Store) -> tuple[Request, stages.Result, Findings | None, bool]:
        announce("capture")
        request, captured = capture_request(location, resolved, store, data)
        request = replace(
            request, tolerance=tolerance, metric=metric, verify=verify, measure=measure
        )
        inputs = [*captured.paths, *map(Path, options.custom_op_libraries)]
        check_destination(path, *inputs)
        _check_side_files(path.resolve(), request.source, options, store, inputs)
        store = store.restricted(request.mode)
        borrowed = bool(replayed and not load_converted(request.source, store).made(replayed))
        if borrowed:  # What the search measured is not true of this model.
            kept = {name: v for name, v in request.options.items() if name != "search_report"}
            request = replace(request, options=kept)
        with closing(HeadStart(path.resolve(), request.mode)) as head_start:
            tap = head_start.tap if options.external_weights == "off" else None
            result = stages.run_request(request, store, announce, progress, tap)
            tuning = _bank_tuning(request, options, store)
            with writing(path) as place:
                draft = head_start.draft_of(result.artefact)
                deliver(result.artefact, request, store, place, alone=True, draft=draft)
        return request, result, tuning, borrowed

    with _store_for(options) as store:
        request, result, tuning, borrowed = pins.run_held(store, lambda: work(store))
    unasked = Verdict(False, "not asked for", metric=metric)
    verdict = Verdict.of(result.findings) if verify else unasked
    sha256 = result.artefact
    if options.external_weights != "off":  # Which rewrites the file.
        sha256 = file_sha256(path)
    notes = tuple(_notes(request, result, tuning, borrowed))
    return Built(path, sha256, result.cached, verdict, notes, result.findings.get("speed"), tuning)


def _bank_tuning(request: Request, options: Options, store: Store) -> Findings | None:
    """Give the banks what tuning has found, even if that was cached, and return its summary."""
    if tuning := lookups.find_tuning(request, store):
        records, _ = bank.decode(tuning.pop("records").encode())
        bank.Bank(store.files).add(records)
        if folder := getattr(options, bank.FOLDER_OPTIONS[options.tune_scope]):
            bank.Bank.in_folder(folder).add(records)
    return tuning


def _notes(
    request: Request, result: stages.Result, tuning: Findings | None, borrowed: bool
) -> Iterator[str]:
    if borrowed:
        yield "The replayed file was built from another source, so its plan may not suit this one."
    if request.data and not request.reads_data:
        yield _IDLE_DATA
    if tuning and tuning["unfinished"]:
        yield "Tuning ran out of time. With a larger search_seconds, it goes on from there."
    if reason := result.findings.get("unmeasured"):
        yield f"The model was not measured: {reason}."


def capture_request(
    location: str, resolved: Resolved, store: Store, data: Data | None = None
) -> tuple[Request, Captured]:
    """Capture a build's files. If options are at fault, add what the model shows of the others."""
    if resolved.faults:
        faults = list(resolved.faults)
        with suppress(GraphKilnError):  # The model's own fault will show once those are mended.
            source = load_source(capture(location, store).key, store)
            options = Options.model_validate(resolved.options)
            if not find_format(source.format).extra:  # A conversion is too long to wait for.
                faults += find_faults(read_signature(source, store, options), options)
        raise options_error(faults)
    data_file = os.fspath(data) if isinstance(data, str | os.PathLike) else None
    captured = capture_inputs(Inputs.of(location, data_file, resolved), store)
    data_key = captured.data or (None if data is None else capture_data(data, store))
    completed = captured.complete(resolved.options)
    cpu = cpu_kind() if find_target(completed["target"]).runs_here else ""
    request = Request(captured.source.key, completed, data_key, mode=captured.mode, cpu=cpu)
    snapshot = bank.Snapshots(store).take(completed, [cpu])
    return replace(request, bank=snapshot, extra=captured.extra), captured


def _default_output(location: str) -> Path:
    name = PurePosixPath(locations.shown(location) if locations.is_url(location) else location)
    if name.suffix == ".kiln":
        raise RequestError(f"{name.name} is already compiled.", "Give its source model.")
    return Path(f"{locations.repository_name(location) or name.stem}.kiln")


def _check_side_files(
    path: Path, source: Key, options: Options, store: Store, inputs: Sequence[Path]
) -> None:
    """Refuse to write a file beside the result over an input, the result or another such file."""
    files = [path.with_name(FUSION_REPORT)] if options.fusion_report else []
    if options.save_original:
        files += original_files(source, store, path, options.original_name)
    taken = {path}
    for file in files:
        check_destination(file, *inputs)
        if clash := taken & {file, *file.parents}:
            hint = "Choose another name for the output, or another original_name."
            raise RequestError(f"Two results would be written to {clash.pop()}.", hint)
        taken.add(file)


@contextmanager
def _store_for(options: Options) -> Iterator[Store]:
    if options.cache:
        yield open_store(options.store)
    else:
        with TemporaryDirectory(prefix="graphkiln-") as folder:
            yield open_store(folder)


def _location(value: object, role: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise RequestError(f"The {role} is a {type(value).__name__}.", "Give a file's path.")
    return str(os.fspath(value))
