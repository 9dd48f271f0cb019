"""One part: its maps as given, the plan for them, and the filter that the plan describes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray, IntArray
from hpcleak.backend import LANES
from hpcleak.backend.alm import aligned_zeros, to_lanes
from hpcleak.backend.modes import from_batch, per_row, rows_to, to_batch
from hpcleak.observe.matrix import ObservationMatrix, plan_observed_weighting
from hpcleak.observe.probes import Probes
from hpcleak.sky.instrument import Noise
from hpcleak.sky.transforms import adjoint, alm_ell, nside_of
from hpcleak.spectra.filter import Filter, NoiseWeighting, Solver


@dataclass(frozen=True, kw_only=True)
class PartMaps:
    """`maps_uk` has the shape (splits, Stokes, pixels), and `templates` (templates, the same)."""

    channel: str
    maps_uk: FloatArray
    mask: FloatArray
    """A weight from 0 to 1, which is 0 wherever a split is unobserved."""
    transfer: FloatArray
    """The beam times the pixel window, up to 3 Nside − 1."""
    templates: FloatArray
    noise: Noise | None = None
    """Of all splits together, if its level is known."""
    relative_variance: FloatArray | None = None
    matrices: Sequence[ObservationMatrix] = ()
    """The map-maker's filter: one for all splits, or one for each."""
    noise_maps: Sequence[FloatArray] = ()
    """The user's simulations of the splits' mean, after any filter."""
    probes: Probes | None = None

    @property
    def nside(self) -> int:
        return nside_of(self.mask)

    @property
    def matrix(self) -> ObservationMatrix | None:
        """The first split's."""
        return self.matrices[0] if self.matrices else None

    @property
    def fields(self) -> str:
        return "EB" if self.maps_uk.shape[1] == 2 else "T"


class AnyPlan(Protocol):
    """What the estimator needs of a part, whether that is filtered or not."""

    @property
    def fields(self) -> int: ...
    @property
    def kept(self) -> BoolArray: ...
    @property
    def transfer(self) -> FloatArray: ...
    @property
    def signal_cl(self) -> FloatArray: ...
    @property
    def split_weights(self) -> FloatArray: ...
    @property
    def subtracts_noise(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class PartPlan:
    """All that is done to a part's maps. Spectra have the shape (fields, ℓ from 0)."""

    filter: Filter
    templates: FloatArray
    transfer: FloatArray
    signal_cl: FloatArray
    """Follows the maps, and is that of the simulated skies."""
    noise_cl: FloatArray
    relative_variance: FloatArray
    split_weights: FloatArray
    subtracts_noise: bool
    mode_weights: FloatArray
    """What each filtered mode is multiplied by, up to the last band's end."""
    fine_mask: BoolArray | None = None
    """The kept pixels of maps that come at a higher Nside than the filter's."""
    anisotropy: FloatArray | None = None
    """How the noise differs between Q and U, as in `Noise`."""
    later_filters: Sequence[Filter] = ()
    """Where each split has a matrix of its own, those of the splits after the first."""
    noise_maps: Sequence[FloatArray] = ()
    probes: Probes | None = None

    @property
    def by_split(self) -> list[Self]:
        """A plan for each filter."""
        filters = self.filter, *self.later_filters
        return [replace(self, filter=each, later_filters=()) for each in filters]

    def with_matrices(self, matrices: Sequence[ObservationMatrix]) -> Self:
        """A stored plan lacks them."""
        if not matrices:
            return self
        pairs = zip(self.by_split, matrices, strict=True)
        first, *later = (replace(plan.filter, matrix=matrix) for plan, matrix in pairs)
        return replace(self, filter=first, later_filters=later)

    @property
    def nside(self) -> int:
        return nside_of(self.relative_variance)

    @property
    def fields(self) -> int:
        return len(self.signal_cl)

    @property
    def kept(self) -> BoolArray:
        return self.filter.weights > 0 if self.fine_mask is None else self.fine_mask

    @property
    def sky_lmax(self) -> int:
        return self.transfer.size - 1

    def draw_noise(self, rng: np.random.Generator) -> FloatArray:
        """Before any map-maker's filter."""
        white_cl = float(self.noise_cl[:, 2:].min())
        excess_cl = (self.noise_cl - white_cl).clip(0)
        noise = Noise(white_cl, excess_cl, self.relative_variance, anisotropy=self.anisotropy)
        return noise.draw(rng, self.nside, self.fields)

    def observed(self, sky: FloatArray) -> FloatArray:
        return self.filter.matrix(sky) if self.filter.matrix else sky


def partners(plans: Sequence[AnyPlan]) -> IntArray:
    """For each field, the other one of its part: B for E, E for B, and T for T."""
    steps = np.concatenate([[1, -1] if plan.fields == 2 else [0] for plan in plans])
    return np.arange(steps.size) + steps


def orthonormal(templates: FloatArray, weights_sr: FloatArray) -> FloatArray:
    """Templates that span the same maps. One that adds nothing on the kept sky is dropped."""
    flat = (templates * np.sqrt(weights_sr)).reshape(len(templates), templates[:1].size)
    norms = np.linalg.norm(flat, axis=1).clip(1e-300)
    values, vectors = np.linalg.eigh(flat @ flat.T / np.outer(norms, norms))
    kept = values > 1e-10
    mixing = vectors[:, kept] / np.sqrt(values[kept]) / norms[:, None]
    return np.tensordot(mixing.T, templates * (weights_sr > 0), 1)


def without(templates: FloatArray, weights_sr: FloatArray, sky: FloatArray) -> FloatArray:
    """A map less its fit by orthonormal templates."""
    if not len(templates):
        return sky
    return sky - np.tensordot(np.tensordot(templates, sky * weights_sr, 2), templates, 1)


class TemplateWeighting(NoiseWeighting):
    """N⁻¹ with infinite noise along the templates. Temperature maps go two to a lane."""

    def __init__(self, plan: PartPlan, lmax: int, lanes: int) -> None:
        self.lmax, self.lanes, self.matrix = lmax, lanes, plan.filter.matrix
        self._templates, self._fields = plan.templates, plan.fields
        templates, weights = plan.templates, plan.filter.weights_sr
        self.weights_sr = weights.astype(np.float32)
        self._weigh = plan_observed_weighting(
            weights, self.matrix, lmax, lanes, polarized=plan.fields == 2
        )
        if self._fields == 1:  # once for each of a lane's skies
            templates = np.concatenate([templates * [[1], [0]], templates * [[0], [1]]])
        columns = self._summed(templates.reshape(-1, self._fields, weights.size), len(templates))
        both_signs = np.where(np.arange(len(columns)) > lmax, 2, 1).astype(np.float32)
        self._columns = columns.reshape(4 * len(columns), -1)
        self._rows = np.repeat(both_signs, 4) * self._columns.T

    def _summed(self, maps: Iterable[FloatArray], lanes: int) -> FloatArray:
        ell = alm_ell(self.lmax)
        alm = np.zeros((lanes, 2, ell.size), np.complex64)
        for out, sky in zip(alm.reshape(-1, self._fields, ell.size), maps, strict=False):
            if sky.any():
                weighed = (sky * self.weights_sr).astype(np.float32, copy=False)
                weighed = self.matrix.transposed(weighed) if self.matrix else weighed
                out[:] = adjoint(weighed, self.lmax) * (ell > 1)
        return to_lanes(alm, lanes)

    def weigh(self, alm: FloatArray, out: FloatArray) -> None:
        self._weigh(alm, out)
        if self._rows.size:
            out -= (self._columns @ (self._rows @ alm.reshape(-1, self.lanes))).reshape(out.shape)

    def project(self, maps: Iterable[FloatArray]) -> FloatArray:
        cleaned = (without(self._templates, self.weights_sr, sky) for sky in maps)
        return self._summed(cleaned, self.lanes)


class PartFilter:
    """K, from a sky to its weighted, inverse-variance filtered modes, and its transpose."""

    def __init__(self, plan: PartPlan, lanes: int = LANES) -> None:
        self.plan, self._lanes = plan, lanes
        self._skies = lanes * 2 // plan.fields
        self._solver = Solver(plan.filter, lanes, self._weighting(plan.filter.lmax))
        self._lmax = plan.mode_weights.shape[1] - 1
        self._mode_weights = per_row(plan.mode_weights)[..., None]

    def _weighting(self, lmax: int) -> TemplateWeighting:
        return TemplateWeighting(self.plan, lmax, self._lanes)

    @cached_property
    def _whole_sky(self) -> TemplateWeighting:
        """A sky reaches beyond the filter's last ℓ, and leaks down from there."""
        return self._weighting(self.plan.sky_lmax)

    @cached_property
    def _filtered_rows(self) -> BoolArray:
        return alm_ell(self.plan.sky_lmax) <= self.plan.filter.lmax

    def _weighed(self, sky: FloatArray) -> FloatArray:
        self._whole_sky.weigh(sky, out := aligned_zeros(sky.shape))
        return out

    def _filtered(self, residual: FloatArray) -> FloatArray:
        modes = from_batch(self._solver.filtered(residual), self.plan.fields, self._lmax)
        modes *= self._mode_weights
        return modes

    def _batches(self, count: int) -> list[slice]:
        return [slice(at, at + self._skies) for at in range(0, count, self._skies)]

    def of_maps(self, maps: Sequence[FloatArray]) -> FloatArray:
        batches = (self._solver.project(maps[some]) for some in self._batches(len(maps)))
        return np.concatenate([self._filtered(each) for each in batches], 2)[..., : len(maps)]

    def of_skies(self, modes: FloatArray) -> FloatArray:
        """Of whole batches of skies, which carry their beam already."""
        filtered = []
        for some in self._batches(modes.shape[2]):
            weighed = self._weighed(to_batch(modes[..., some], self.plan.sky_lmax, self._lanes))
            residual = aligned_zeros((rows_to(self.plan.filter.lmax) // 2, 4, self._lanes))
            np.take(weighed, np.flatnonzero(self._filtered_rows), 0, residual, "clip")
            filtered.append(self._filtered(residual))
        return np.concatenate(filtered, 2)

    def transposed(self, modes: FloatArray) -> FloatArray:
        """Of one batch of probes."""
        plan, solver = self.plan, self._solver
        probes = to_batch(modes * self._mode_weights, plan.filter.lmax, self._lanes)
        sky = aligned_zeros((self._filtered_rows.size, 4, self._lanes))
        sky[self._filtered_rows] = solver.solve(solver.over_signal(probes))
        return from_batch(self._weighed(sky), plan.fields, plan.sky_lmax)
