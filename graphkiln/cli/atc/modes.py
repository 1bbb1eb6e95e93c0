"""What each of ATC's modes does."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from graphkiln import api
from graphkiln.atc import precheck
from graphkiln.atc.keys.settings import Refusal
from graphkiln.cli.atc.flags import Flags
from graphkiln.cli.compile import build_and_report
from graphkiln.cli.model_document import model_document
from graphkiln.cli.model_tables import print_description
from graphkiln.cli.output import out, print_note
from graphkiln.files import check_destination, publish
from graphkiln.pipeline.delivery import fusion_result
from graphkiln.pipeline.formats.conversions import load_converted
from graphkiln.pipeline.formats.table import find_format
from graphkiln.pipeline.options.parse import Resolved
from graphkiln.pipeline.request.faults import Fault, options_error, refuse
from graphkiln.runtime import read_description
from graphkiln.runtime.errors import GraphKilnError, ModelError
from graphkiln.store import open_store

# ATC allows only the flags for precision, kernel variants, caches, logs and debugging here.
_NOT_WITH_SINGLEOP = (
    *("model", "framework", "mode", "display_model_info", "insert_op_conf", "out_nodes"),
    *("input_shape", "input_shape_range", "dynamic_batch_size", "dynamic_image_size"),
    *("dynamic_dims", "input_fp16_nodes", "output_type", "data"),
)


def run(arguments: Sequence[str]) -> None:
    flags = Flags(arguments)
    if any(fault.key == "mode" for fault in flags.faults):
        raise options_error(flags.faults)
    modes = {"0": _build, "1": _to_json, "3": _precheck, "6": _display}
    (_single_ops if flags["singleop"] else modes[flags["mode"] or "0"])(flags)


def _build(flags: Flags) -> None:
    flags.require("model", "framework", "output")
    if flags["output"].endswith("/"):
        message = f"--output={flags['output']} has no file name."
        flags.faults.append(Fault("output", message, "Add one, without a suffix.", "E10022"))
    keywords = _verification(flags)
    resolved = flags.resolve()
    if flags.faults:
        raise options_error(resolved.faults)
    output = Path(f"{flags['output'].removesuffix('.kiln')}.kiln")
    try:
        _compile(flags["model"], output, resolved, keywords)
    except ModelError as error:
        _write_json(_report_path(flags), precheck.failed_report(flags["model"], error))
        raise
    if resolved.options.get("fusion_report"):
        _write_json(Path("fusion_result.json"), fusion_result(read_description(output)), output)


def _single_ops(flags: Flags) -> None:
    from graphkiln.atc.single_op.file import read_single_ops

    flags.require("output")
    for flag in _NOT_WITH_SINGLEOP:
        if flags[flag] not in ("", "0"):
            message = f"--{flag} cannot be used with --singleop."
            flags.faults.append(Fault(flag, message, "Drop it.", "E10047"))
    keywords = _verification(flags)
    try:
        ops = read_single_ops(Path(flags["singleop"]))
    except Refusal as refusal:
        flags.faults += refusal.faults
    resolved = flags.resolve()
    refuse(resolved.faults)
    resolved = replace(resolved, notes=(*resolved.notes, *ops.notes))
    with TemporaryDirectory() as folder:
        for name, (model, dims) in ops.models.items():
            source = Path(folder, "op.onnx")
            source.write_bytes(model.SerializeToString())
            request = replace(resolved, options={**resolved.options, "dims": dims})
            _compile(str(source), Path(flags["output"], f"{name}.kiln"), request, keywords)
            resolved = replace(resolved, notes=())


def _to_json(flags: Flags) -> None:
    flags.require("om", "json")
    resolved = flags.resolve()
    refuse(resolved.faults)
    path = Path(flags["json"])
    check_destination(path, Path(flags["om"]))
    if flags["framework"]:
        _write_json(path, _describe_source(flags, resolved), Path(flags["om"]))
    else:
        model = _kiln(flags)
        _write_json(path, model_document(model, read_description(model)), model)
    out.print(f"Wrote {path}", soft_wrap=True)


def _precheck(flags: Flags) -> None:
    flags.require("model", "framework")
    resolved, path, store = flags.resolve(), _report_path(flags), open_store()
    if flags.faults:
        raise options_error(resolved.faults)
    check_destination(path, Path(flags["model"]))
    for note in resolved.notes:
        print_note(note)
    try:
        request, _ = api.capture_request(flags["model"], resolved, store)
        report = precheck.report(flags["model"], request, store.restricted(request.mode))
    except ModelError as error:
        _write_json(path, precheck.failed_report(flags["model"], error))
        raise
    _write_json(path, report, Path(flags["model"]))
    if report["result"] == "failed":
        raise GraphKilnError(report["cause"][0]["message"], f"{path} lists every operator.")
    out.print(f"All {report['total']} operators pass. Wrote {path}", soft_wrap=True)


def _display(flags: Flags) -> None:
    flags.require("om")
    refuse(flags.resolve().faults)
    print_description(_kiln(flags), read_description(_kiln(flags)))


def _compile(model: str, output: Path, resolved: Resolved, keywords: dict[str, Any]) -> None:
    # ATC leaves its fusion report in the current folder, not beside the model.
    options = {name: value for name, value in resolved.options.items() if name != "fusion_report"}
    build_and_report(model, output, replace(resolved, options=options), **keywords)


def _verification(flags: Flags) -> dict[str, Any]:
    keywords: dict[str, Any] = {"verify": flags["verify"] != "false", "data": flags["data"] or None}
    keywords["metric"] = flags["metric"] or None
    try:
        keywords["tolerance"] = float(flags["tolerance"]) if flags["tolerance"] else None
    except ValueError:
        message = f"--tolerance={flags['tolerance']} is not a number."
        flags.faults.append(Fault("tolerance", message, "Give one such as 1e-3.", "E10001"))
    return keywords


def _describe_source(flags: Flags, resolved: Resolved) -> dict[str, Any]:
    """Describe a source model without its weights."""
    store = open_store()
    request, _ = api.capture_request(flags["om"], resolved, store)
    source = load_converted(request.source, store)
    return find_format(source.format).describe(source, store, flags["dump_mode"] == "1")


def _kiln(flags: Flags) -> Path:
    """A script written for ATC names net.om where net.kiln was built."""
    path = Path(flags["om"])
    return path.with_suffix(".kiln") if path.suffix == ".om" and not path.exists() else path


def _report_path(flags: Flags) -> Path:
    return Path(flags["check_report"] or "check_result.json")


def _write_json(path: Path, content: Any, *sources: Path) -> None:
    publish(path, f"{json.dumps(content, indent=2)}\n".encode(), *sources)
