"""The files of `hpcleak spectra`: its stored estimator, its tables and its SACC file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcleak.arrays import Array
from hpcleak.io.files import atomic
from hpcleak.io.hdf5 import create_file, open_file, write_quantities
from hpcleak.io.matrices import MappedArrays
from hpcleak.io.provenance import Settings
from hpcleak.io.records import FORMAT, Dataset, read_record, write_record
from hpcleak.observe.matrix import ObservationMatrix
from hpcleak.observe.temperature_matrix import TemperatureMatrix
from hpcleak.sky.bandpass import Bandpass
from hpcleak.sky.bins import Bins
from hpcleak.sky.transforms import dl_per_cl
from hpcleak.spectra.filter import Filter
from hpcleak.spectra.pairs.analytic import LocalScatter
from hpcleak.spectra.pairs.calibration import PairCalibration
from hpcleak.spectra.pairs.covariance import Scatter
from hpcleak.spectra.pairs.estimator import PairEstimator
from hpcleak.spectra.pairs.part import PartPlan
from hpcleak.spectra.pairs.plain import PlainPlan
from hpcleak.spectra.pairs.results import PairSpectra
from hpcleak.spectra.pairs.simulated import Round
from hpcleak.spectra.pairs.windows import Response, Unmixing

_REPEAT_MARGIN = 1e-6  # keeps the covariance invertible, and changes no χ²
PIECE, ESTIMATOR = "piece of an estimator", "estimator"

_KINDS = {"filtered": (PartPlan, Scatter), "plain": (PlainPlan, LocalScatter)}


def _datasets(*names: str) -> tuple[Dataset, ...]:
    return tuple(
        Dataset(name, "uK^2 sr" if name in ("signal_cl", "noise_cl") else "1") for name in names
    )


_OF_PLANS = _datasets("transfer", "signal_cl", "noise_cl", "split_weights", "subtracts_noise")
_OF_PLANS += _datasets("mode_weights", "templates")
FORMAT[PartPlan] = (
    *_OF_PLANS,
    Dataset("filter", Filter),
    Dataset("relative_variance"),
    Dataset("fine_mask", optional=True),
    Dataset("anisotropy", optional=True),
)
FORMAT[PlainPlan] = _OF_PLANS + _datasets(
    "window", "window_alm", "squared_window_cl", "samples", "noise_gain", "gain_and_leak"
)
FORMAT[Unmixing] = _datasets("direct", "swapped", "windows")
FORMAT[Scatter] = _datasets("draws")
FORMAT[LocalScatter] = _datasets("amplitudes", "is_b", "shares")
FORMAT[Round] = _datasets("signal", "controls", "noise", "scatter")
FORMAT[Response] = _datasets("direct", "swapped")


def write_piece(path: Path, piece: Any, settings: Settings) -> None:
    with create_file(path, PIECE, settings) as file:
        _write_with_filters(file, piece)


def read_piece[T](path: Path, kind: type[T]) -> T:
    with open_file(path, PIECE) as file:
        return _read_with_filters(file, kind)


def _write_with_filters(group: h5py.Group, record: Any) -> None:
    write_record(group, record)
    for number, design in enumerate(record.later_filters if isinstance(record, PartPlan) else ()):
        write_record(group.create_group(f"later_filters/{number}"), design)


def _read_with_filters(group: h5py.Group, kind: type) -> Any:
    record: Any = read_record(group, kind)
    if (later := group.get("later_filters")) is None:
        return record
    filters = [read_record(later[str(number)], Filter) for number in range(len(later))]
    return replace(record, later_filters=filters)


def write_estimators(path: Path, estimators: Sequence[PairEstimator], settings: Settings) -> None:
    with create_file(path, ESTIMATOR, settings) as file:
        file.attrs["channels"] = list(estimators[0].channels)
        for each in estimators:
            found = each.calibration
            group = file.create_group(
                "plain" if isinstance(found.scatter, LocalScatter) else "filtered"
            )
            records = {"bands": each.bands, "unmixing": found.unmixing, "scatter": found.scatter}
            for name, record in (
                records | {f"part_{k}": p for k, p in enumerate(each.plans)}
            ).items():
                _write_with_filters(group.create_group(name), record)
            for number, plan in enumerate(each.plans):
                if isinstance(plan, PartPlan) and plan.filter.matrix:
                    group[f"part_{number}"].attrs["matrices"] = list(
                        map(_matrix_name, plan.by_split)
                    )
            write_quantities(group, {"heights": (found.heights, "1"), "noise": (found.noise, "1")})
            if found.shared_noise is not None:
                write_quantities(group, {"shared_noise": (found.shared_noise, "1")})


def _matrix_name(plan: PartPlan) -> str:
    matrix = plan.filter.matrix
    assert matrix is not None
    assert isinstance(matrix.arrays, MappedArrays)
    return matrix.arrays.path.name


def read_estimators(path: Path) -> list[PairEstimator]:
    with open_file(path, ESTIMATOR) as file:
        channels = list(file.attrs["channels"])
        return [_read_range(file[name], channels, *_KINDS[name]) for name in _KINDS if name in file]


def _read_plan(group: h5py.Group, kind: type) -> Any:
    plan, folder = _read_with_filters(group, kind), Path(group.file.filename).parent
    if (names := group.attrs.get("matrices")) is None:
        return plan
    matrix = ObservationMatrix if plan.fields == 2 else TemperatureMatrix
    return plan.with_matrices([matrix(MappedArrays(folder / name)) for name in names])


def _read_range(group: h5py.Group, channels: list[str], plan: type, scatter: type) -> PairEstimator:
    return PairEstimator(
        channels=channels,
        plans=[_read_plan(group[f"part_{k}"], plan) for k in range(len(channels))],
        bands=read_record(group["bands"], Bins),
        calibration=PairCalibration(
            unmixing=read_record(group["unmixing"], Unmixing),
            scatter=read_record(group["scatter"], scatter),
            heights=group["heights"][()],
            noise=group["noise"][()],
            shared_noise=group["shared_noise"][()] if "shared_noise" in group else None,
        ),
    )


def spectra_columns(found: PairSpectra) -> dict[str, Array]:
    """A row for each band of each spectrum, in the order of the covariance."""
    names = np.repeat(found.spectra, found.ell_min.size, axis=0).T
    return dict(zip(("first", "second", "spectrum"), names, strict=True)) | {
        "ell_min": np.tile(found.ell_min, len(found.spectra)),
        "ell_max": np.tile(found.ell_max, len(found.spectra)),
        "dl": np.concatenate([found.dl_uk2(*key) for key in found.spectra]),
        "dl_error": np.sqrt(np.diag(found.covariance)),
    }


def null_columns(found: PairSpectra) -> dict[str, Sequence[Any]]:
    names = ("channel", "splits", "spectrum", "chi2", "dof", "pte")
    return {name: [getattr(null, name) for null in found.nulls] for name in names}


def write_spectra_sacc(
    path: Path, found: PairSpectra, bandpasses: Mapping[str, Bandpass], notes: Mapping[str, str]
) -> None:
    """As BBPower reads it: the values are D_ℓ, and the windows take a theory C_ℓ to them."""
    import sacc

    data, count = sacc.Sacc(), found.ell_min.size
    ell = np.arange(found.windows(*found.spectra[0]).shape[1])
    polarized = any(spectrum != "TT" for *_, spectrum in found.spectra)
    quantity = "cmb_polarization" if polarized else "cmb_temperature"
    for name, band in bandpasses.items():
        shared = {"quantity": quantity, "spin": 2 * polarized, "ell": ell, "beam": 1.0 + 0 * ell}
        if np.isnan(band.centre_ghz):
            data.add_tracer("Map", name, **shared)
            continue
        ghz, transmission = band.frequency_ghz, band.transmission
        if ghz.size < 3:  # BBPower takes differences of the frequencies
            ghz, transmission = band.centre_ghz * np.array([0.999, 1, 1.001]), np.array([0.0, 1, 0])
        data.add_tracer("NuMap", name, nu=ghz, bandpass=transmission, **shared)
    order: list[int] = []
    for number, (first, second, spectrum) in enumerate(found.spectra):
        windows = found.windows(first, second, spectrum) * dl_per_cl(ell[-1])
        # BBPower reads all four of a channel's own spectra too, though its BE is its EB.
        for letters in [spectrum, *["BE"] * (first == second and spectrum == "EB")]:
            data.add_ell_cl(
                f"cl_{letters.lower().replace('t', '0')}",
                first,
                second,
                (found.ell_min + found.ell_max) / 2,
                found.dl_uk2(first, second, spectrum),
                window=sacc.BandpowerWindow(ell, windows.T),
            )
            order += range(number * count, (number + 1) * count)
    covariance = found.covariance[np.ix_(order, order)]
    repeats = np.setdiff1d(range(len(order)), np.unique(order, return_index=True)[1])
    covariance[repeats, repeats] *= 1 + _REPEAT_MARGIN
    data.add_covariance(covariance)
    notes = {"values": "D_ell in uK^2; the windows act on C_ell in uK^2", **notes}
    data.metadata.update({key: ascii(text)[1:-1] for key, text in notes.items()})
    with atomic(path) as partial:
        data.save_fits(str(partial))
