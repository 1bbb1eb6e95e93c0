"""From plain options as typed to `Options`: everything that can be checked without the model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from graphkiln.pipeline.bank import FOLDER_OPTIONS
from graphkiln.pipeline.engines.cpu.targets import find_target
from graphkiln.pipeline.readers import locations
from graphkiln.pipeline.request.faults import Fault, problem_of, refuse, suggest
from graphkiln.pipeline.request.options import Options, option_meanings
from graphkiln.pipeline.request.values import overlay, read_pairs
from graphkiln.runtime.checksum import file_sha256
from graphkiln.runtime.description import FRAMEWORK, NATIVE
from graphkiln.runtime.errors import RequestError

_FIELDS = Options.model_fields
_MAPPINGS = {name for name, info in _FIELDS.items() if get_origin(info.annotation) is dict}

LOCAL_OPTIONS = {
    "store": "a batch uses the farm's store, GRAPHKILN_STORE",
    "cache": "a batch always uses the cache",
    "summary": "only `graphkiln compile` and `graphkiln atc` print one",
}
"""The options that only some callers can honour, and why the others cannot."""


@dataclass(frozen=True)
class Resolved:
    options: dict[str, Any]  # For `Request.options`.
    notes: tuple[str, ...] = ()  # To be shown: what was accepted but has no effect.
    faults: tuple[Fault, ...] = ()  # The options at fault are left out of `options`.
    # Where the calibration files are, by their paths in `options`, which hold no secrets.
    calibration: Mapping[str, str] = field(default_factory=dict, repr=False)


def parse_options(mapping: Mapping[str, Any]) -> Options:
    """Validate options under their plain names, reporting every fault at once."""
    faults: list[Fault] = []
    options = _parse(mapping, faults)
    refuse(faults)
    return options


def is_option(key: str) -> bool:
    return key in _FIELDS or key.partition(".")[0] in _MAPPINGS


def no_such_option(key: str, other_names: Collection[str] = ()) -> Fault:
    hint = suggest(key, [*_FIELDS, *other_names], "`graphkiln options` lists them.")
    return Fault(key, f"There is no option {key!r}.", hint)


class GivenOptions:
    """Options as they were typed, on their way to one form."""

    def __init__(self, folder: Path) -> None:
        self.values: dict[str, Any] = {}
        self.faults: list[Fault] = []
        self.notes: list[str] = []
        self._calibration: dict[str, str] = {}
        self._folder = folder

    def add(self, key: str, value: Any) -> None:
        """Add an option. `pin.NAME` is one entry of the mapping `pin`, and mappings merge."""
        name, _, entry = key.partition(".")
        if name in _MAPPINGS:
            try:
                entries = {entry: value} if entry else read_pairs(value)
            except ValueError as error:
                self.faults.append(Fault(name, f"Option {name}: {error}."))
            else:
                self.values = overlay(self.values, {name: entries})
        elif self.values.setdefault(key, value) is not value and self.values[key] != value:
            message = f"{key} is given as both {self.values[key]!r} and {value!r}."
            self.faults.append(Fault(key, message, "Give it once."))

    def resolve(self, honoured: Collection[str]) -> Resolved:
        if self.values.pop("file_digests", None):
            self.notes.insert(0, "file_digests has no effect: GraphKiln sets it from the files.")
        options = _parse(self.values, self.faults)
        resolved = options.model_dump(
            mode="json", exclude_defaults=True, exclude={"unknown_options"}
        )
        try:
            resolved["target"] = find_target(options.target).name
        except RequestError as error:
            self.faults.append(Fault("target", error.message, error.hint))
        self.notes += _idle_options(options)
        resolved |= self._files(options)
        for name in sorted(LOCAL_OPTIONS.keys() & resolved.keys() - set(honoured)):
            value = locations.shown(str(resolved.pop(name)))
            self.notes.append(f"{name}={value} has no effect: {LOCAL_OPTIONS[name]}.")
        return Resolved(resolved, tuple(self.notes), tuple(self.faults), self._calibration)

    def _files(self, options: Options) -> dict[str, Any]:
        """Make paths absolute, and record what the libraries hold."""
        digests = dict(map(self._library, options.custom_op_libraries))
        found = {
            "custom_op_libraries": list(digests),
            "calibration": {
                name: {**raw.model_dump(), "path": self._samples(name, raw.path)}
                for name, raw in options.calibration.items()
            },
            "file_digests": dict(sorted(digests.items())),
            **{name: self._bank(name, options) for name in FOLDER_OPTIONS.values()},
        }
        return {name: value for name, value in found.items() if value}

    def _bank(self, name: str, options: Options) -> str:
        if not (location := getattr(options, name)):
            return ""
        if locations.is_url(location):
            message = f"{name} names the URL {locations.shown(location)}."
            self.faults.append(Fault(name, message, "Give a folder."))
            return locations.shown(location)
        path = self._absolute(location)
        is_written = options.tune and FOLDER_OPTIONS[options.tune_scope] == name
        with self._checking(name, path):
            try:
                next(path.iterdir(), None)
            except FileNotFoundError:
                if not is_written:
                    self.notes.append(f"{name} has no effect: there is no folder {path}.")
        return str(path)

    def _library(self, location: str) -> tuple[str, str]:
        if locations.is_url(location):
            message = f"custom_op_libraries names the URL {locations.shown(location)}."
            hint = "Give a path, at which the library also is where the model runs."
            self.faults.append(Fault("custom_op_libraries", message, hint))
            return locations.shown(location), ""
        path = self._absolute(location)
        with self._checking("custom_op_libraries", path):
            return str(path), file_sha256(path)
        return str(path), ""

    def _samples(self, input_name: str, location: str) -> str:
        """Note where an input's calibration files are, and return the name to know them by."""
        if locations.is_url(location):  # Two URLs may differ in nothing but their secrets.
            name = f"{locations.shown(location)}#{input_name}"
        else:
            location = str(path := self._absolute(location))
            name = locations.shown(location)
            with self._checking("calibration", path):
                path.stat()
        self._calibration[name] = location
        return name

    def _absolute(self, path: str) -> Path:
        return (self._folder / locations.local(path)).absolute()

    @contextmanager
    def _checking(self, key: str, path: Path) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            message = f"{key} names {path}, which cannot be read: {reason}."
            self.faults.append(Fault(key, message, "Check the path."))


def _parse(mapping: Mapping[str, Any], faults: list[Fault]) -> Options:
    """Return the options that are valid, and add the others' faults to `faults`."""
    try:
        options = Options.model_validate(mapping)
    except ValidationError as error:
        faults += [_explain(details) for details in error.errors()]
        wrong = {details["loc"][0] for details in error.errors()}
        options = Options.model_validate({k: v for k, v in mapping.items() if k not in wrong})
    faults += _conflicts(options)
    return options


def _explain(details: ErrorDetails) -> Fault:
    key, *path = map(str, details["loc"])
    if key not in _FIELDS:
        return no_such_option(key)
    place = ".".join([key, *path])
    return Fault(key, f"Option {place}: {problem_of(details)}.", option_meanings()[key])


def _idle_options(options: Options) -> Iterator[str]:
    """Name the options that have no effect without another, or beside one."""
    needs = dict.fromkeys(["dump_nodes", "dump_side", "dump_runs", "dump_statistics"], "dump")
    for name, needed in {**needs, "original_name": "save_original", "tune_scope": "tune"}.items():
        if getattr(options, name) != _FIELDS[name].default and not getattr(options, needed):
            yield f"{name} has no effect without {needed}."
    if options.memory_priority and options.max_streams not in (1, _FIELDS["max_streams"].default):
        yield "max_streams has no effect: memory_priority uses a single stream."
    is_timed = options.precision == "auto" or options.tune
    if "search_seconds" in options.model_fields_set and not is_timed:
        yield "search_seconds has no effect without precision auto or tune."
    for name in ("tune", *FOLDER_OPTIONS.values()):
        if getattr(options, name) and not options.search:
            yield f"{name} has no effect with search off, as in a replay."
    if not options.search and options.precision == "auto" and not options.search_report:
        yield "precision auto has no effect with search off."
    has_plan = options.activation_ranges or options.node_precisions
    if not options.search and options.calibrate and not has_plan:
        yield "calibrate has no effect with search off."
    for name, image in options.images.items():
        if image.padding_value and not any(image.padding):
            yield f"images.{name}.padding_value has no effect without padding."


def _conflicts(options: Options) -> Iterator[Fault]:
    may_be_int8 = "int8" in options.narrow_storages or options.precision == "auto"
    for name in ("calibrate", "calibration", "activation_ranges", "reduce_range"):
        if getattr(options, name) and not may_be_int8:
            yield Fault(name, f"{name} is only for int8.", "Add --precision int8.")
    for node, (low, high, *_) in options.activation_ranges.items():
        if low > high:
            message = f"The activation range of {node!r} is empty."
            yield Fault("activation_ranges", message, "Write the least value first.")
    if NATIVE in options.exclude_engines and (
        FRAMEWORK in options.exclude_engines or not options.fallback
    ):
        yield Fault(
            "exclude_engines",
            "Neither the native engine nor the framework engine may be used.",
            "Allow one of them: the host engine does only shape arithmetic.",
        )
    for node, engine in options.pin.items():
        if engine == FRAMEWORK and not options.fallback:
            message = f"Node {node!r} is pinned to the framework engine, but fallback is off."
            yield Fault("pin", message, "Drop the pin, or allow fallback.")
    if repeated := sorted({name for name in options.outputs if options.outputs.count(name) > 1}):
        yield Fault("outputs", f"outputs holds {repeated[0]!r} twice.", "Name each output once.")
