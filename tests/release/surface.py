"""The public surface, as one line for each promise: a name, an argument, a flag or a field."""

import inspect
import re
from pathlib import Path

import numpy as np

import graphkiln
from graphkiln import cli, runtime
from graphkiln.dashboard.app import create_app
from graphkiln.farm.batch import Batch
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.request.options import Options
from graphkiln.tasks.manifest import schema as manifest_schema
from graphkiln.tasks.records import roster
from tests.commands import command
from tests.release.fixtures import write_manifest

KEYED_BY_DATA = {"options", "shapes", "labels", "retries"}


def describe_surface(rig, model):
    """`rig` is a restored release, in the current folder, and `model` that release's file."""
    worker = roster.Worker("w@host", 1, "0", "0" * 64, "store", ["check"], [], 1, 1, 0)
    roster.announce(rig.ledger, worker)
    return {
        *_python(model),
        *_flags("graphkiln", cli._application("")),
        *_settings(),
        *_c_header(),
        *_web(rig.batches),
        *_documents(rig.batches, model),
    }


def _python(model):
    modules = {"graphkiln": graphkiln, "backend": graphkiln.backend, "runtime": runtime}
    for prefix, module in modules.items():
        for name in module.__all__:
            yield from _callable(f"{prefix}.{name}", getattr(module, name))
    objects = [Batch("id"), graphkiln.GraphKilnError("message"), graphkiln.load(model)]
    for thing in objects:
        for name in set(dir(thing)) - set(dir(Exception)):
            if not name.startswith("_"):
                yield from _callable(f"{type(thing).__name__}.{name}", getattr(thing, name))


def _callable(name, thing):
    yield f"python {name}"
    if inspect.isroutine(thing):
        for place, parameter in enumerate(inspect.signature(thing).parameters.values()):
            where = f" at {place}" * (parameter.kind is parameter.POSITIONAL_OR_KEYWORD)
            yield f"python {name}({parameter.replace(annotation=parameter.empty)}){where}"


def _flags(path, group):
    yield f"command {path}"
    for parameter in group.params:
        default = "" if parameter.default is None else f" = {parameter.default}"
        if not parameter.hidden:
            yield from (f"command {path} {flag}{default}" for flag in parameter.opts)
            yield from (f"command {path} {flag}" for flag in parameter.secondary_opts)
    for name, inner in getattr(group, "commands", {}).items():
        yield from _flags(f"{path} {name}", inner)


def _settings():
    yield from (f"option {name}" for name in Options.model_fields)
    for name in ("Manifest", "Model", "Limits", "Exclusion"):
        for key, field in getattr(manifest_schema, name).model_fields.items():
            yield f"manifest {name} {field.alias or key}"


def _c_header():
    header = (Path(graphkiln.__file__).parent / "tools/export/model.h").read_text()
    code = " ".join(re.sub(r"(?s)/\*.*?\*/", "", header).split())
    yield from (f"c {found}" for found in re.findall(r"typedef struct {.*?} \w+;", code))
    yield from (f"c {found}" for found in re.findall(r"(?:const \w+ \*|void )\w+\(.*?\);", code))


def _web(batches):
    with open_farm() as farm:
        app = create_app(farm, None)
        client = app.test_client()
        places = {"<batch>": batches["mixed"], "<int:index>": "2", "<name>": "nightly"}
        for rule in map(str, app.url_map.iter_rules()):
            yield f"route {rule}"
            if rule.startswith("/api/"):
                path = re.sub("<.*?>", lambda found: places[found[0]], rule)
                yield from _fields(f"json {rule} ", client.get(path).json)
        for name, label in re.findall(r"(?m)^(\w+)(?:{(\w+)=)?", client.get("/metrics").text):
            yield f"metric {name} {label}".strip()


def _documents(batches, model):
    manifest, mixed = write_manifest(Path(), "surface", 1, "absent.onnx"), batches["mixed"]
    source = "times1.onnx"
    requests = {
        "compile": [source, "-o", "m.kiln"],
        "inspect": [model],
        "verify": ["m.kiln", "--against", source, "--per-layer"],
        "bench": ["m.kiln", "--seconds", "0", "--profile"],
        "run": ["m.kiln", "--data", _write_inputs()],
        "export": ["m.kiln", "-o", "exported"],
        "plan": [manifest],
        "status": [mixed],
        "wait": ["absent"],  # For the form of an error.
        "logs": [mixed],
        "diff": [mixed, mixed],
        "schedule history": ["nightly"],
        "schedule rollback": ["nightly"],
        "schedule run": ["nightly"],
        "cache gc": ["--max-size", "1GB"],
        **{name: [] for name in ("options", "batches", "workers", "doctor", "schedule list")},
        **{name: [] for name in ("cache stats", "cache verify")},
        "schedule remove": ["nightly"],
    }
    for name, arguments in requests.items():
        document = command(*name.split(), *arguments, "--json", status=None).json
        yield from _fields(f"json {name} ", document)


def _write_inputs():
    np.savez("inputs.npz", x=np.ones((1, 4), np.float32))
    return "inputs.npz"


def _fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA or isinstance(item, list):
                yield from _fields(f"{path}.{key}", item)
