"""The public surface, as one line for each promise: a name, an argument, a flag or a field.

A release promises only what its manual shows. All else is free to move.
"""

import inspect
import re
from pathlib import Path

import graphkiln
from graphkiln import cli, runtime
from graphkiln.dashboard.app import create_app
from graphkiln.farm.batch import Batch
from graphkiln.farm.client import open_farm
from graphkiln.pipeline.request.options import Options
from graphkiln.tasks.manifest import schema as manifest_schema
from tests.commands import command
from tests.release.fixtures import write_manifest

KEYED_BY_DATA = {"options"}
# The JSON documents that the manual describes, and the page that names each one's fields.
DOCUMENTS = {
    "status": "batches.md",
    "/api/batches/<batch>": "batches.md",
    "wait": "getting-started.md",
    "compile": "deployment.md",
    "inspect": "file-format.md",
}


def describe_surface(rig, model):
    """`rig` is a restored release, in the current folder, and `model` that release's file."""
    return {
        *_python(model),
        *_flags("graphkiln", cli._application("")),
        *_settings(),
        *_c_header(),
        *_web(rig.batches),
        *_documents(rig.batches, model),
    }


def keep_documented(lines, checkout):
    """The lines of a surface whose names the checkout's manual sets as code."""
    pages = [checkout / "README.md", *(checkout / "docs").glob("*.md")]
    shown = {page.name: _code_words(page) for page in pages if page.name != "architecture.md"}
    anywhere = set().union(*shown.values())

    def is_shown(line):
        match line.split(" = ")[0].split():
            case ["json", document, path]:
                names = set(re.findall(r"\w+", path))
                return names <= shown[DOCUMENTS[document]]
            case ["python", name, *_]:  # A function's arguments go with it.
                return name.split("(")[0].split(".")[-1] in anywhere
            case ["command" | "option", *_, name]:
                return name in anywhere
            case ["route", rule]:
                return not rule.startswith("/static/")
        return True  # The manifest's schema, the metrics and the C header are shown whole.

    return sorted(filter(is_shown, lines))


def _code_words(page):
    code = re.findall(r"(?s)```.*?```|`[^`]*`", page.read_text())
    return set(re.findall(r"[\w-]+", " ".join(code)))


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
        if parameter.param_type_name == "option" and not parameter.hidden:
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
        yield from (f"route {rule}" for rule in app.url_map.iter_rules())
        status = client.get(f"/api/batches/{batches['mixed']}").json
        yield from _fields("json /api/batches/<batch> ", status)
        for name, label in re.findall(r"(?m)^(\w+)(?:{(\w+)=)?", client.get("/metrics").text):
            yield f"metric {name} {label}".strip()


def _documents(batches, model):
    write_manifest(Path(), "surface", 1)  # And with it times1.onnx.
    requests = {
        "compile": ["times1.onnx", "-o", "m.kiln"],
        "inspect": [model],
        "status": [batches["mixed"]],
        "wait": ["absent"],  # For the form of an error.
    }
    for name, arguments in requests.items():
        document = command(name, *arguments, "--json", status=None).json
        yield from _fields(f"json {name} ", document)


def _fields(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            if key not in KEYED_BY_DATA or isinstance(item, list):
                yield from _fields(f"{path}.{key}", item)
