"""Arrays in .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from tokenize import TokenError

import numpy as np

from fusewright.api.writing import replacing
from fusewright.dtypes import BF16, F32, Array, as_dtype
from fusewright.errors import InputError


def read_arrays(path: Path) -> dict[str | None, Array]:
    """Return a file's arrays by name. The one array of a .npy file has the name None."""
    try:
        seekable = path if path.is_file() else BytesIO(path.read_bytes())  # The path may name a pipe.
        loaded = np.load(seekable, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {None: _typed(loaded)}
        with loaded:
            return {name: _typed(np.asarray(array)) for name, array in loaded.items()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (EOFError, MemoryError, SyntaxError, TokenError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        reason = "it holds other data, or pickled objects" if "pickle" in str(error) else error
        raise InputError(f"{path} is not a .npy or .npz file of numbers: {reason}") from None


def _typed(array: Array) -> Array:
    """NumPy saves bfloat16 as pairs of bytes without a type."""
    return array.view(as_dtype(BF16)) if array.dtype == np.dtype("V2") else array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write a .npz file, or a .npy file if it is named so. bfloat16, which the formats lack, is written as float32."""
    plain = {name: array.astype(F32) if array.dtype == BF16 else array for name, array in arrays.items()}
    if path.suffix == ".npy" and len(plain) != 1:
        raise InputError(f"a .npy file holds one array, but the outputs are {list(plain)}; name a .npz file")
    with replacing(path, streams=True) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:  # `numpy.savez` takes names as keywords, which rules some out.
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
