"""`so.save` and `so.load`: named arrays in an `.npz` file, and telling that from bare leaves."""

import io
import os
import pathlib
import secrets
import shutil
import types
import zipfile
from collections.abc import Mapping
from typing import IO, Any, TypeVar

import numpy as np

from structops._core.arrays import is_traced
from structops._storage.legacy.matching import read_leaves
from structops._storage.named import decode, encode

TreeT = TypeVar("TreeT")
File = str | os.PathLike[str] | IO[bytes]

_ZIP = b"PK"


def save(file: File, tree: Any) -> None:
    """Write any pytree to an `.npz` file, which `so.load` reads under this or any later release.

    The file holds the arrays and numbers that you gave, and what is needed to recognise the model.
    It holds no factor, no code and no pickle.

    Args:
        file: A path, which is used as it is and replaced atomically; or a binary file, which is
            written from its position.
        tree: A pytree of arrays, keys, kernels, operators, factorisations, posteriors and so on.

    Example:
        >>> import io, jax.numpy as jnp, structops as so
        >>> build = lambda d: so.factorize(so.Diagonal(d))
        >>> file = io.BytesIO()
        >>> so.save(file, build(jnp.array([2.0, 4.0])))
        >>> _ = file.seek(0)
        >>> print(so.load(file, build(jnp.ones(2))).solve(jnp.ones(2)))
        [0.5  0.25]
    """
    if is_traced(tree):
        raise TypeError("tree must not be traced: call so.save outside jit, vmap and grad.")
    if isinstance(file, str | os.PathLike):
        _replace(pathlib.Path(os.path.realpath(file)), encode(tree))
    else:
        _check_binary(file, "write", "wb")
        # Offered no `seek`, zipfile writes straight through, as a pipe or an appended file needs.
        write = lambda data: file.write(data) or len(data)
        flush = getattr(file, "flush", lambda: None)
        _write(types.SimpleNamespace(write=write, flush=flush), encode(tree))


def load(file: File, like: TreeT) -> TreeT:
    """Read what `so.save` or `eqx.tree_serialise_leaves` wrote, under this or an earlier release.

    Each leaf gets the type of `like`'s, weak or not, and factors are computed again from the saved
    operators. A `ValueError` names a part of `like` that does not fit the file or describes another
    model. A file that is damaged, or of a newer format, raises one too.

    Args:
        file: A path, which gains `.eqx` if it has no suffix and is not from `so.save`; or a binary
            file, which is read from its position to its end.
        like: A pytree that was built as the saved one was, from any values. It may be abstract,
            from `jax.eval_shape` or `eqx.filter_eval_shape`.

    Example:
        >>> import io, structops as so
        >>> file = io.BytesIO()
        >>> so.save(file, {"k": so.kernels.RBF(0.5), "step": 7})
        >>> _ = file.seek(0)
        >>> loaded = so.load(file, {"k": so.kernels.RBF(), "step": 0})
        >>> print(loaded["k"].lengthscale, loaded["step"])
        0.5 7
    """
    if is_traced(like):
        raise TypeError("like must not be traced: call so.load outside jit, vmap and grad.")
    if isinstance(file, str | os.PathLike):
        with open(_with_suffix(pathlib.Path(file)), "rb") as opened:
            return load(opened, like)
    _check_binary(file, "read", "rb")
    if not getattr(file, "seekable", lambda: False)():
        file = io.BytesIO(file.read())
    return decode(like, _read(file), "file") if _is_zip(file) else read_leaves(file, like)


def _check_binary(file: Any, method: str, mode: str) -> None:
    if not hasattr(file, method):
        raise TypeError(f"file must be a path or a binary file, but got {type(file).__name__}.")
    if isinstance(file, io.TextIOBase):
        raise TypeError(f'file must be opened in binary mode, "{mode}", but got a text file.')


def _with_suffix(path: pathlib.Path) -> pathlib.Path:
    """Equinox adds `.eqx` to a path that has no suffix, and `so.save` adds nothing."""
    if path.suffix or not path.name or not path.with_suffix(".eqx").exists():
        return path
    if path.is_file():
        with open(path, "rb") as file:
            if _is_zip(file):
                return path
    return path.with_suffix(".eqx")


def _is_zip(file: IO[bytes]) -> bool:
    start, first = file.tell(), file.read(len(_ZIP))
    file.seek(start)
    return first == _ZIP


def _replace(path: pathlib.Path, arrays: Mapping[str, Any]) -> None:
    """Write beside `path`, and rename once all is on the disk."""
    if path.exists() and not path.is_file():  # A device or a pipe must stay what it is.
        with open(path, "wb") as file:
            return _write(file, arrays)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"file must be in a folder that exists, but {path.parent} is none.")
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            _write(file, arrays)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _write(file: Any, arrays: Mapping[str, Any]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            if array.dtype.type.__module__ != "numpy":  # NumPy alone knows no bfloat16.
                array = array.view(f"V{array.itemsize}")
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _read(file: IO[bytes]) -> dict[str, np.ndarray]:
    start, arrays = file.tell(), {}
    try:
        with zipfile.ZipFile(file) as archive:
            first = min(entry.header_offset for entry in archive.infolist())
            for name in archive.namelist():
                entry = io.BytesIO(archive.read(name))  # Which compares its checksum.
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(entry)
    except MemoryError:
        raise
    except Exception as error:  # Damage can show as nearly any error of zipfile, zlib or NumPy.
        raise ValueError(
            f"file is damaged or cut short, or is not from so.save: {error}. Copy or save it again."
        ) from error
    if first != start:
        raise ValueError("file holds more than one saved pytree. Save each in a file of its own.")
    return arrays
