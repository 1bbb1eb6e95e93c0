"""Refusing a manifest that asks for too much, by counting, before any job is made."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from graphkiln.tasks.manifest import schema
from graphkiln.tasks.manifest.file import ManifestError, ManifestFile, Place

MOST_JOBS = 1_000_000
MOST_SETTINGS_BYTES = 10**9  # Each job's record has its own copy of its settings.

_TOO_MANY = f"This makes more than {MOST_JOBS:,} jobs, counting those that are excluded."


def check_listed(file: ManifestFile) -> None:
    """Count the profiles as they are written. Through aliases, they may be too many to check."""
    models = _get(file.content, "models")
    usual = _get(_get(file.content, "defaults"), "profiles")
    jobs = 0
    for index, model in enumerate(models if isinstance(models, list) else ()):
        profiles = _get(model, "profiles") or usual
        jobs += len(profiles) if isinstance(profiles, dict) else 1
        if jobs > MOST_JOBS:
            _refuse(file, ("models", index), _TOO_MANY)


def check_matrix(
    file: ManifestFile, manifest: schema.Manifest, files: Sequence[Sequence[str]]
) -> None:
    """Count the jobs of each model's `files`, and the size of their settings."""
    jobs = size = 0
    defaults = manifest.defaults
    usual_size, usual_profiles = _size(defaults), list(_profiles(defaults))
    for index, (model, found) in enumerate(zip(manifest.models, files, strict=True)):
        shared_size = usual_size + _size(model)
        for profile, own_size in _profiles(model) if model.profiles else usual_profiles:
            count = max(len(found), 1) * _count_variants([profile, model, defaults])
            jobs, size = jobs + count, size + count * (shared_size + own_size)
        if jobs > MOST_JOBS:
            _refuse(file, ("models", index), _TOO_MANY)
        if size > MOST_SETTINGS_BYTES:
            message = "The settings of these jobs come to more than 1 GB, as each has a copy."
            _refuse(file, ("models", index), message)


def _profiles(owner: schema.Defaults) -> Iterator[tuple[schema.Profile, int]]:
    for profile in (owner.profiles or {"default": schema.Profile()}).values():
        yield profile, _size(profile)


def _count_variants(layers: Sequence[schema.Profile]) -> int:
    """The first layer that has a list overrides the others."""
    targets = precisions = None
    for layer in layers:
        targets = targets or layer.targets or layer.target
        precisions = precisions or layer.precisions or layer.precision
    return len(set(targets or [""])) * len(set(precisions or [""]))


def _size(layer: schema.Profile) -> int:
    return len(repr([layer.shapes, layer.dims, layer.options, layer.ge]))


def _get(content: Any, key: str) -> Any:
    return content.get(key) if isinstance(content, dict) else None


def _refuse(file: ManifestFile, place: Place, message: str) -> NoReturn:
    file.fault(place, message, "Split the batch.")
    raise ManifestError.of(file.faults)
