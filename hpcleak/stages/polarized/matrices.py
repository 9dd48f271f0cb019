"""The one observation matrix of a run to r: the user's, one for all of theirs, or a forecast's."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hpcleak.arrays import BoolArray
from hpcleak.config.polarized import PolarizedConfig
from hpcleak.errors import InputError
from hpcleak.io.hdf5 import is_current
from hpcleak.io.matrices import MappedArrays, load_matrix, store_matrix
from hpcleak.observe.matrix import ObservationMatrix
from hpcleak.observe.observation import Observation
from hpcleak.observe.projections import scan_filter, shared_projection
from hpcleak.separate.polarized.common_beam import known_pixels
from hpcleak.separate.polarized.experiment import mean_depth, on_grid
from hpcleak.separate.polarized.refiltering import Refiltering, kept_modes, solved_refiltering
from hpcleak.stages.channels import leaking_spectra

log = logging.getLogger(__name__)

Refilterings = Sequence[Sequence[Refiltering]]
_Matrices = list[ObservationMatrix | None]
_SCAN_LENGTH_DEG = 45.0
_LEAST_KEPT = 0.5  # of the modes that the heaviest filter keeps


def under_one_matrix(
    config: PolarizedConfig, channels: list[Observation], mask: BoolArray
) -> tuple[list[Observation], Refilterings]:
    """The channels, each with that matrix if there is one, and the ways of their maps to it."""
    nside, forecast, as_they_are = config.ilc.nside, config.forecast, [()] * len(channels)
    if forecast.scan_polynomials:
        channels = [on_grid(each, nside) for each in channels]
        scans = mean_depth(channels), forecast.scan_polynomials
        common = scan_filter(*scans, forecast.scan_length_deg or _SCAN_LENGTH_DEG)
        return _under(_stored(config, common), channels), as_they_are
    if not config.has_matrices:
        return channels, as_they_are
    if others := {each.nside for each in channels} - {nside}:
        raise InputError(
            f"observation_matrix needs the maps at ilc.nside, {nside}, and some have "
            f"Nside {min(others)}"
        )
    own, distinct = _own_matrices(config, channels)
    if len(distinct) == 1 and all(map(all, own)):
        return _under(distinct[0], channels), as_they_are
    channels = [
        replace(each, mask=np.all([each.mask, *(m.observed for m in matrices if m)], axis=0))
        for each, matrices in zip(channels, own, strict=True)
    ]
    known = known_pixels(mask, channels)
    common = min(distinct, key=lambda each: kept_modes(each, known))
    projection = shared_projection(distinct, known, mean_depth(channels))
    share = kept_modes(projection, known) / kept_modes(common, known) if projection else 0
    if projection and share > _LEAST_KEPT:
        log.info("The filters share %.0f%% of the modes that the heaviest keeps", 100 * share)
        common = _stored(config, projection)
        return _under(common, channels), [[Refiltering(None, common, known)]] * len(channels)
    log.info("The maps are brought to the heaviest of their filters")
    ways = [_solved(*each, common, known) for each in zip(channels, own, strict=True)]
    return _under(common, channels), ways


def _under(matrix: ObservationMatrix, channels: list[Observation]) -> list[Observation]:
    spectra = leaking_spectra(matrix, channels[0].lmax)
    return [
        replace(each, mask=each.mask & matrix.observed, matrix=matrix, temperature_cl=spectra)
        for each in channels
    ]


def _own_matrices(
    config: PolarizedConfig, channels: list[Observation]
) -> tuple[list[_Matrices], list[ObservationMatrix]]:
    """Those of each channel, and the distinct ones. Copies of a matrix become one object."""
    distinct: dict[str, ObservationMatrix] = {}
    loaded: dict[Path | None, ObservationMatrix | None] = {None: None}
    for entry, channel in zip(config.channels, channels, strict=True):
        for path in (path for path in entry.matrix_files if path and path not in loaded):
            matrix = load_matrix(path, channel.mask, config.output)
            loaded[path] = distinct.setdefault(_digest(matrix), matrix)
    own = [[loaded[path] for path in entry.matrix_files] for entry in config.channels]
    return own, list(distinct.values())


def _solved(
    channel: Observation, own: _Matrices, common: ObservationMatrix, known: BoolArray
) -> list[Refiltering]:
    if all(each is common for each in own):
        return []
    try:
        return [solved_refiltering(each, common, channel.mask, known) for each in own]
    except InputError as error:
        raise InputError(f"channel {channel.name}: {error}") from error


def _digest(matrix: ObservationMatrix) -> str:
    digest = hashlib.sha256()
    for name, values in sorted(matrix.arrays.items()):
        # SciPy chooses the indices' width by how a matrix was made.
        digest.update(np.ascontiguousarray(values, "f4" if name.endswith("data") else "u4").data)
    return digest.hexdigest()


def _stored(config: PolarizedConfig, matrix: ObservationMatrix) -> ObservationMatrix:
    """In the run's folder, as a user's is, so that a node's ranks share one copy."""
    path = config.output / f"matrix-{_digest(matrix)[-12:]}.h5"
    if not is_current(path, "matrix", {}):
        store_matrix(path, matrix)
    return ObservationMatrix(MappedArrays(path))
