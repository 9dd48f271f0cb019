"""Observation matrices: from TOAST's files to a copy in the run's folder that ranks share."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import psutil
from scipy import sparse

from hpcleak.arrays import Array, BoolArray
from hpcleak.errors import InputError
from hpcleak.io.hdf5 import create_file, is_current, open_file, write_quantities
from hpcleak.io.provenance import file_hash
from hpcleak.observe.matrix import ObservationMatrix
from hpcleak.observe.temperature_matrix import TemperatureMatrix
from hpcleak.sky.pixels import nested_order
from hpcleak.sky.transforms import nside_of

_BYTES_PER_ELEMENT = 40  # while it is reordered
_COVERED_SHARE = 0.9


class MappedArrays(Mapping[str, Array]):
    """The datasets of an HDF5 file, mapped into memory. It goes to other ranks as its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with open_file(path, "matrix") as file:
            self._places = {n: (d.dtype, d.id.get_offset(), d.shape) for n, d in file.items()}

    def __getitem__(self, name: str) -> Array:
        dtype, offset, shape = self._places[name]
        return np.memmap(self.path, dtype, "r", offset, shape) if offset else np.empty(shape, dtype)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def stored_path(path: Path, run: Path) -> Path:
    return run / f"matrix-{file_hash(path)[-12:]}.h5"


def load_matrix(
    path: Path, seen: BoolArray, run: Path, *, polarized: bool = True
) -> ObservationMatrix:
    """The matrix for maps that hold the `seen` pixels. It is converted once, into `run`."""
    stored, converted, nside = stored_path(path, run), None, nside_of(seen)
    kind = ObservationMatrix if polarized else TemperatureMatrix
    stored = stored if polarized else stored.with_stem(f"{stored.stem}-intensity")
    if is_current(stored, "matrix", {}):
        matrix = kind(MappedArrays(stored))
        _require_size(path, matrix.qu.shape, nside)
    else:
        whole = _read(path, nside)
        if not polarized and whole.shape[0] != 3 * seen.size:
            raise InputError(f"{path} has Q and U alone, and spectra of I need its rows for I too")
        matrix = converted = kind.from_toast(whole, nside)
    _require_coverage(path, matrix.observed, seen)
    if converted:
        store_matrix(stored, converted)
    return kind(MappedArrays(stored))


def store_matrix(path: Path, matrix: ObservationMatrix) -> None:
    with create_file(path, "matrix", {}) as file:
        write_quantities(file, {name: (values, "1") for name, values in matrix.arrays.items()})


def _read(path: Path, nside: int) -> sparse.csr_array:
    try:
        with np.load(path) as archive:
            _require_size(path, tuple(archive["shape"].tolist()), nside)
            needed = _BYTES_PER_ELEMENT * archive.zip.getinfo("data.npy").file_size / 4
        if needed > (free := psutil.virtual_memory().available):
            raise InputError(
                f"{path} takes about {needed / 1e9:.1f} GB to read, "
                f"and {free / 1e9:.1f} GB is available"
            )
        matrix = sparse.csr_array(sparse.load_npz(path))
        matrix.check_format(full_check=True)
    except (
        OSError,
        EOFError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        BadZipFile,
    ) as error:
        raise InputError(
            f"{path} is not a whole sparse matrix, as scipy.sparse.save_npz writes one"
        ) from error
    if np.iscomplexobj(matrix.data) or not np.isfinite(matrix.data).all():
        raise InputError(f"{path} holds elements that are not finite real numbers")
    return matrix


def _require_size(path: Path, shape: tuple[int, ...], nside: int) -> None:
    sizes = [stokes * 12 * nside**2 for stokes in (3, 2)]
    if shape not in [(size, size) for size in sizes]:
        fits = [
            n for k in (3, 2) if 12 * k * (n := math.isqrt(shape[0] // (12 * k))) ** 2 == shape[0]
        ]
        guess = f" It may be for Nside {fits[0]}." if fits and len(set(shape)) == 1 else ""
        raise InputError(
            f"{path} has the size {' × '.join(map(str, shape))}. An observation matrix for maps "
            f"at Nside {nside} is square, of size {sizes[0]} with I, Q and U, or {sizes[1]} "
            f"without I.{guess}"
        )


def _require_coverage(path: Path, observed: BoolArray, seen: BoolArray) -> None:
    if observed[seen].mean() >= _COVERED_SHARE:
        return
    cause = "It must be in NESTED order, with all of I, then Q, then U, and for these maps"
    if observed[nested_order(nside_of(seen))][seen].mean() >= _COVERED_SHARE:
        cause = "It seems to be in RING order, and must be NESTED"
    raise InputError(
        f"{path} has rows for only {observed[seen].mean():.0%} of the kept pixels. {cause}"
    )
