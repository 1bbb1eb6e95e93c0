"""The user's own inputs: arrays by input name, in an .npz file."""

import io
import os
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkiln.pipeline.formats.reference import Arrays
from graphkiln.pipeline.readers import File, read_alone
from graphkiln.runtime.atomic import PRIVATE
from graphkiln.runtime.errors import RequestError
from graphkiln.store import Key, Store

Data = str | os.PathLike[str] | Mapping[str, Any]

_HOW_TO_SAVE = "Save one array for each input: numpy.savez('data.npz', input_name=array)."


def capture_data(data: Data, store: Store) -> Key:
    """Store the arrays in a form that depends on their contents alone. Only builds read them."""
    return store.restricted(PRIVATE).put(encode_arrays(read_data(data)))


def read_data(data: Data) -> Arrays:
    if isinstance(data, Mapping):
        return dict(data)
    if not isinstance(data, str | os.PathLike):
        raise RequestError(
            f"data is a {type(data).__name__}.", "Give an .npz file, or arrays by input name."
        )
    return read_alone(lambda reading: read_arrays(reading.open(os.fspath(data))))


def read_arrays(file: File) -> Arrays:
    return decode_arrays(b"".join(file.read("The data file", RequestError)), file.shown)


def decode_arrays(content: bytes, name: str = "The data") -> Arrays:
    if content.startswith(np.lib.format.MAGIC_PREFIX):
        raise RequestError(f"{name} is one array (.npy), without an input's name.", _HOW_TO_SAVE)
    if not zipfile.is_zipfile(io.BytesIO(content)):
        raise RequestError(f"{name} is not an .npz file, or is truncated.", _HOW_TO_SAVE)
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {
                member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
                for member in archive.namelist()
            }
    except Exception as error:  # Each of zipfile, zlib and NumPy has its own.
        pickled = "allow_pickle" in str(error)
        reason = "it holds Python objects, which are never loaded" if pickled else error
        raise RequestError(f"{name} cannot be read: {reason}.", _HOW_TO_SAVE) from None


def encode_arrays(arrays: Mapping[str, Any]) -> bytes:
    """Write an .npz file. Unlike `numpy.savez`, this takes any name and records no time."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, value in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, _plain(name, value), allow_pickle=False)
    return content.getvalue()


def _plain(name: str, value: Any) -> Any:
    """Return the array in a type that an .npz file can name."""
    try:
        array = np.asarray(value)
    except ValueError:
        array = np.array([None])
    if array.dtype == object and all(isinstance(item, str) for item in array.flat):
        return array.astype(str)
    if array.dtype == object:
        raise RequestError(
            f"{name!r} is not a tensor, so an .npz file cannot hold it.",
            "Pass sequences and maps to graphkiln.load(...).run(...) in Python.",
        )
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array  # bfloat16 and kin.
