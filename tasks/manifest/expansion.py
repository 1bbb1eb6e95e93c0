"""From a manifest to its jobs: the matrix of models, profiles, precisions and targets."""

import copy
import glob
import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from graphkiln.atc.resolve import resolve_options
from graphkiln.pipeline.bank import FOLDER_OPTIONS
from graphkiln.pipeline.captures import Inputs
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.options.parse import Resolved
from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.request.faults import quoted, suggest
from graphkiln.pipeline.request.metrics import Metric, checked_metric
from graphkiln.pipeline.request.request import Request
from graphkiln.runtime.errors import RequestError
from graphkiln.store.urls import Url
from graphkiln.tasks.manifest import limits, schema
from graphkiln.tasks.manifest.file import ManifestError, ManifestFile, Place
from graphkiln.tasks.records.jobs import Priority, Spec
from graphkiln.tasks.reports.failures import in_manifest_words
from graphkiln.tasks.reports.file_names import MOST_NAME_BYTES, path_part

_Layers = Sequence[tuple[Place, schema.Profile]]
"""Settings with their places in the file. Later ones override earlier ones."""


@dataclass(frozen=True)
class Wanted:
    """A job whose files have not been read yet."""

    spec: Spec
    inputs: Inputs
    line: int  # Of its model, in the manifest.


@dataclass(frozen=True)
class Expansion:
    path: Path
    priority: Priority
    jobs: Sequence[Wanted]
    notes: Sequence[str]
    gates: schema.Gates


@dataclass(frozen=True)
class _Variant:
    fields: Mapping[str, Any]  # Of `Spec`.
    resolved: Resolved
    data: str | None = field(repr=False)


def expand_manifest(
    path: str | os.PathLike[str], priority: Priority | None = None, measure: bool = False
) -> Expansion:
    """Return a manifest's jobs, or raise `ManifestError` with all its faults.

    `measure` holds for the jobs whose settings do not say.
    """
    file = ManifestFile(Path(path).expanduser())
    limits.check_listed(file)
    manifest = _validate(file)
    matrix = _Matrix(file, manifest, measure)
    files = [matrix.find(("models", n), model.path) for n, model in enumerate(manifest.models)]
    limits.check_matrix(file, manifest, files)
    for index, model in enumerate(manifest.models):
        matrix.add(("models", index), model, files[index])
    if not matrix.jobs and not file.faults:
        file.fault(("exclude",), "Every job is excluded.", "Exclude less.")
    if file.faults:
        raise ManifestError.of(file.faults)
    notes, priority = list(matrix.notes), priority or manifest.priority
    return Expansion(file.path.absolute(), priority, matrix.jobs, notes, manifest.gates)


def _validate(file: ManifestFile) -> schema.Manifest:
    """Return the manifest without its faulty values, so that the rest can be checked too."""
    try:
        return schema.Manifest.model_validate(file.content)
    except ValidationError as error:
        content = copy.deepcopy(file.content)
        for details in error.errors():
            file.fault(details["loc"], *_explain(details))
            _drop(content, details["loc"])
    try:
        return schema.Manifest.model_validate(content)
    except ValidationError:
        raise ManifestError.of(file.faults) from None


def _drop(content: Any, place: Place) -> None:
    for part in place[:-1]:
        inside = isinstance(content, list) and isinstance(part, int)
        if inside or (isinstance(content, dict) and part in content):
            content = content[part]
    if place and isinstance(content, dict):
        content.pop(place[-1], None)


def _explain(details: ErrorDetails) -> tuple[str, str]:
    place = details["loc"]
    key = next((part for part in reversed(place) if isinstance(part, str)), "The manifest")
    example = "The least that a manifest says is `models: [model.onnx]`."
    match details["type"]:
        case "extra_forbidden":
            hint = suggest(key, _keys_at(place[:-1]), "Compiler options go under `options`.")
            return f"There is no key {key!r} here.", hint
        case "missing":
            return f"{key!r} is missing.", example
        case "literal_error" if place == ("version",):
            message = f"This release reads manifests of version 1, not {details['input']!r}."
            return message, "Upgrade GraphKiln, or leave `version` out."
        case "value_error":
            return f"{key}: {details['ctx']['error']}.", ""
        case "model_type" | "dict_type":
            given = quoted(details["input"])
            return f"{key} should be keys with values, not {given}.", "" if place else example
        case "too_short" | "string_too_short":
            return f"{key} is empty.", "Give it a value."
        case _ if details["input"] is None:
            return f"{key} is empty.", "Give it a value, or leave it out."
    problem = details["msg"].partition(", unable")[0]
    return f"{key}: {problem.replace('Input', quoted(details['input']), 1)}.", ""


def _keys_at(place: Place) -> list[str]:
    section: type[schema.Section] = schema.Manifest
    if place[-2:-1] == ("profiles",):
        section = schema.Profile
    elif place:
        key = next(part for part in reversed(place) if isinstance(part, str))
        sections: dict[str, type[schema.Section]] = {
            "models": schema.Model,
            "limits": schema.Limits,
            "exclude": schema.Exclusion,
            "gates": schema.Gates,
        }
        section = sections.get(key, schema.Defaults)
    return [name for name, info in section.model_fields.items() if not info.alias]


class _Matrix:
    def __init__(self, file: ManifestFile, manifest: schema.Manifest, measure: bool) -> None:
        self._file = file
        self._measure = measure
        self._manifest = manifest
        self._folder = file.path.absolute().parent
        self._named: dict[str, str] = {}
        self.jobs: list[Wanted] = []
        self.notes: dict[str, None] = {}

    def find(self, place: Place, path: str) -> list[str]:
        """Return the files that a path stands for. A missing one fails its own jobs, later."""
        location = self._locate(path)
        if not locations.is_pattern(path) or os.path.lexists(location):
            return [location]
        if not locations.is_url(path):
            found, hint = self._glob(path), f"Paths start from {self._folder}."
        else:
            url, hint = Url.parse(path), "Check the address and your access to it."
            try:
                found = locations.find_urls(url)
            except Exception as error:  # Each remote file system has errors of its own.
                message = f"{url.shown} cannot be listed: {url.explain(error)}."
                self._file.fault((*place, "path"), message, hint)
                return []
        if not found:
            self._file.fault((*place, "path"), f"No file matches {locations.shown(path)}.", hint)
        return sorted(found)

    def add(self, place: Place, model: schema.Model, files: Sequence[str]) -> None:
        variants = list(self._variants(place, model))
        exclusions = [*(self._manifest.exclude or ()), *(model.exclude or ())]
        line = self._file.line(place)
        for location in files:
            name, shown = _name_of(model.name, location), locations.shown(location)
            specs = [Spec(model=name, location=shown, **variant.fields) for variant in variants]
            kept = [
                Wanted(spec, Inputs.of(location, variant.data, variant.resolved), line)
                for spec, variant in zip(specs, variants, strict=True)
                if not any(self._matches(exclusion, spec) for exclusion in exclusions)
            ]
            if kept:
                self._take_name((*place, "name"), name, shown)
                self.jobs += kept

    def _variants(self, place: Place, model: schema.Model) -> Iterator[_Variant]:
        defaults = self._manifest.defaults
        base: _Layers = [(("defaults",), defaults), (place, model)]
        home, owner = (place, model) if model.profiles else (("defaults",), defaults)
        for profile, own in (owner.profiles or {"default": schema.Profile()}).items():
            layers = [*base, ((*home, "profiles", profile), own)]
            self._check_length(layers[-1][0], profile)
            settings = _merge([self._settings(*layer) for layer in layers])
            precisions, targets = (
                dict.fromkeys(settings.get(key, [None])) for key in ("precisions", "targets")
            )
            for precision, target in product(precisions, targets):
                resolved = self._resolve(layers, settings, precision, target)
                options = resolved.options
                fields = {  # GraphEngine's keys may set what the manifest leaves open.
                    "profile": profile,
                    "precision": precision or options.get("precision", "fp32"),
                    "target": target or _target_name(options),
                    "options": options,
                    "tolerance": settings.get("tolerance"),
                    "metric": self._metric(layers, settings),
                    "verify": settings.get("verify", True),
                    "measure": settings.get("measure", self._measure),
                    "time_limit": settings.get("limits", {}).get("time"),
                    "memory_limit": settings.get("limits", {}).get("memory"),
                }
                yield _Variant(fields, resolved, self._data(settings, fields))

    def _settings(self, place: Place, layer: schema.Profile) -> dict[str, Any]:
        settings = layer.model_dump(exclude_none=True, include=set(schema.Profile.model_fields))
        for one in ("target", "precision"):
            if one in settings and f"{one}s" in settings:
                self._file.fault((*place, one), f"Both {one} and {one}s are given.", "Keep one.")
            elif one in settings:
                settings[f"{one}s"] = settings.pop(one)
            if one in settings.get("options", {}):
                message = f"The {one} names the job, so it cannot be given under options."
                self._file.fault((*place, "options", one), message, f"Write `{one}s:` instead.")
        return settings

    def _metric(self, layers: _Layers, settings: Mapping[str, Any]) -> Metric:
        try:
            return checked_metric(settings.get("metric"), settings.get("tolerance"))
        except RequestError as error:
            place = next(place for place, layer in reversed(layers) if layer.metric)
            missing = settings.get("tolerance") is None
            hint = "Add one, as in `tolerance: 0.005`." if missing else error.hint
            self._file.fault((*place, "metric"), error.message, hint)
            return "max"

    def _data(self, settings: Mapping[str, Any], fields: Mapping[str, Any]) -> str | None:
        unverified = Request("", fields["options"], tolerance=fields["tolerance"], verify=False)
        if fields["verify"] or fields["measure"] or unverified.reads_data:
            return self._locate(settings["data"]) if "data" in settings else None
        if "data" in settings:
            self.notes["`data` has no effect on jobs that are neither verified nor tuned."] = None
        return None

    def _resolve(
        self,
        layers: _Layers,
        settings: Mapping[str, Any],
        precision: str | None,
        target: str | None,
    ) -> Resolved:
        keywords = settings.keys() & {"shapes", "dims", "options", "ge", "fallback", "tune"}
        resolved = resolve_options(
            **{keyword: settings[keyword] for keyword in keywords},
            precision=precision,
            target=target,
            folder=self._folder,
            strict=False,
        )
        for fault in resolved.faults:
            hint = in_manifest_words(fault.hint)
            self._file.fault(_place_of(fault.key, layers), fault.headline, hint)
        self.notes |= dict.fromkeys(resolved.notes)
        if resolved.options.get("tune") and resolved.options.keys() & FOLDER_OPTIONS.values():
            self.notes["A batch only reads a bank's folder: its tuning goes to the store."] = None
        return resolved

    def _locate(self, path: str) -> str:
        if locations.is_url(path):
            return path
        local = self._folder / os.path.expanduser(path)  # noqa: PTH111 (keeps an unknown ~name)
        return str(local) if os.path.lexists(local) else str(local).replace("\\", "/")

    def _glob(self, pattern: str) -> list[str]:
        pattern = os.path.expanduser(pattern.replace("\\", "/"))  # noqa: PTH111
        # Path.glob takes no absolute pattern, and matches hidden files.
        found = glob.glob(pattern, root_dir=self._folder, recursive=True)  # noqa: PTH207
        return [str(self._folder / name) for name in found]

    def _matches(self, exclusion: schema.Exclusion, spec: Spec) -> bool:
        patterns = {name: pattern for name, pattern in vars(exclusion).items() if pattern}
        path = patterns.pop("path", None)
        if path:
            tail = path.replace("\\", "/").removeprefix("./")
            if not fnmatchcase(spec.location, tail) and not fnmatchcase(spec.location, f"*/{tail}"):
                return False
        return bool(path or patterns) and all(
            fnmatchcase(getattr(spec, name), pattern) for name, pattern in patterns.items()
        )

    def _take_name(self, place: Place, name: str, location: str) -> None:
        self._check_length(place, name)
        # On macOS, Net and net are one folder, as are the two ways to write an accent.
        folded = unicodedata.normalize("NFD", name).casefold()
        if folded in self._named:
            self._file.fault(
                place,
                f"Two models are named {name!r}: {self._named[folded]} and {location}.",
                'Give each its own `name`. For a glob, write name: "{folder}-{stem}".',
            )
        self._named[folded] = location

    def _check_length(self, place: Place, name: str) -> None:
        if len(path_part(name).encode(errors="replace")) > MOST_NAME_BYTES:
            message = f"The name {name[:40]!r}... is too long for a file."
            self._file.fault(place, message, f"Keep it within {MOST_NAME_BYTES} bytes.")


def _target_name(options: Mapping[str, Any]) -> str:
    target: str = options.get("target", "host")
    return "host" if target in ("host", find_target("host").name) else target


def _name_of(template: str, location: str) -> str:
    text = locations.shown(location)
    if locations.is_url(location):
        text = locations.as_text(unquote(text, errors="surrogateescape"))
    path = PurePosixPath(text)
    if name := locations.repository_name(location):
        return template.replace("{stem}", name).replace("{folder}", Url.parse(location).server)
    return template.replace("{stem}", path.stem).replace("{folder}", path.parent.name)


def _merge(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Mappings merge key by key; any other value replaces the earlier one."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = _merge([merged[key], value]) if both else value
    return merged


def _place_of(key: str, layers: _Layers) -> Place:
    """Find where an option was set."""
    for place, layer in reversed(layers):
        if key in (layer.options or {}):
            return (*place, "options", key)
        for scope, keys in (layer.ge or {}).items():
            if isinstance(keys, Mapping) and key in keys:
                return (*place, "ge", scope, key)
        for name in (key, f"{key}s"):
            if name in layer.model_fields_set:
                return (*place, name)
    return layers[1][0]
