"""The channels' band sums, and what the fiducial CMB and each channel's noise add to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from hpcleak.arrays import BoolArray, ComplexArray, FloatArray, IntArray
from hpcleak.separate.polarized.experiment import PolarizedExperiment
from hpcleak.separate.polarized.noise import smooth_ratio
from hpcleak.sky.transforms import cross_cl, dl_per_cl
from hpcleak.spectra.analysis import Analysis
from hpcleak.spectra.angles import turned
from hpcleak.spectra.band_model import BandModel
from hpcleak.spectra.cross import CrossSpectra

ChannelMaps = Sequence[FloatArray] | FloatArray
"""For each channel, its Q and U at the common resolution; or, with splits, `sum_and_nulls`."""


def stacks_of(maps: ChannelMaps) -> list[FloatArray]:
    return [each.reshape(-1, *each.shape[-2:]) for each in maps]


def first_maps(maps: ChannelMaps) -> FloatArray:
    """Shape (channels, Q U, pixels), without the nulls."""
    return np.array([each[0] for each in stacks_of(maps)])


def maps_to_filter(maps: ChannelMaps) -> list[FloatArray]:
    """The channels' maps, the same turned by 45°, and then each channel's nulls."""
    first = first_maps(maps)
    return [*first, *turned(first), *(null for each in stacks_of(maps) for null in each[1:])]


def own_sums(alm: ComplexArray, weights: FloatArray) -> FloatArray:
    """Each map's EE and BB sums: (maps, E B, bands). `weights` is (E B, bands, ℓ from 0)."""
    return np.einsum("mfl,fbl->mfb", cross_cl(alm, alm)[..., : weights.shape[-1]], weights)


@dataclass(frozen=True, kw_only=True)
class ChannelSums:
    """All that the cleaning needs of a sky."""

    both: CrossSpectra
    """Of the channels' maps, and then of the same turned by 45°."""
    null_sums: FloatArray
    """The mean over each channel's nulls, of shape (E B, bands, channels)."""
    nulls: IntArray
    likeness: FloatArray
    """The correlations of the channels' Q, and of their U, on small scales."""
    alm: ComplexArray
    """Each channel's E and B, which show where on the sky its power lies."""
    turned_alm: ComplexArray
    maps: FloatArray
    """Each channel's Q and U, before the filter."""
    per_ell: FloatArray

    @classmethod
    def of(
        cls,
        experiment: PolarizedExperiment,
        maps: ChannelMaps,
        alm: ComplexArray,
        per_ell: FloatArray,
    ) -> Self:
        """`alm` is that of `maps_to_filter`, and `per_ell` weighs its EE and BB from ℓ = 0."""
        bands, count = experiment.bands, len(maps)
        nulls = np.array([len(each) - 1 for each in stacks_of(maps)])
        means = np.repeat(np.eye(count) / nulls.clip(1), nulls, axis=0)
        null_sums = np.zeros((2, len(bands), count))
        if nulls.any():
            weights = per_ell[:, None] * bands.members(bands.lmax)
            null_sums = np.tensordot(own_sums(alm[2 * count :], weights), means, (0, 0))
        first = first_maps(maps)
        return cls(
            both=CrossSpectra.of(alm[: 2 * count], bands, per_ell),
            null_sums=null_sums,
            nulls=nulls,
            likeness=_likeness(first, experiment.mask),
            alm=alm[:count],
            turned_alm=alm[count : 2 * count],
            maps=first,
            per_ell=per_ell,
        )


def _likeness(maps: FloatArray, mask: BoolArray) -> FloatArray:
    steps = np.sign(np.diff(maps[..., mask])).swapaxes(0, 1)  # signs tame bright or noisy pixels
    return steps @ steps.mT / max(1, steps.shape[-1])


@dataclass(frozen=True, kw_only=True)
class Expected:
    """Mean band sums, of shape (E B, bands), and the independent `modes` in each."""

    unit: FloatArray
    """For D_ℓ = 1 µK² at the band's centre, falling as foregrounds' does."""
    cmb: FloatArray
    channel_noise: FloatArray
    """With the channels along a last axis."""
    modes: FloatArray

    @classmethod
    def calibrated(
        cls,
        experiment: PolarizedExperiment,
        analysis: Analysis,
        model: BandModel,
        noise_sums: FloatArray,
    ) -> Self:
        """`noise_sums` are those of simulated noise: (skies, channels, E B, bands).

        The bands' windows give the shape of each channel's noise, and the simulations correct it.
        """
        lmax, bands = analysis.filter.lmax, len(model.bands)
        # Bands that scatter together hold fewer modes than each would alone.
        blocks = model.relative_covariance[: 2 * bands, : 2 * bands].reshape(2, bands, 2, bands)
        variance = np.einsum("fbfb->fb", blocks)
        modes = 2 / np.maximum(np.einsum("fbfc->fb", blocks), variance)
        own = np.einsum("fbfl->fbl", model.response)
        noise_dl = experiment.noise_cl[:, : lmax + 1] * dl_per_cl(lmax) / analysis.transfer**2
        noise = model.response.sum(2).clip(0) @ noise_dl.T
        for channel, found in enumerate(noise_sums.mean(0)):
            counted = len(noise_sums) * modes * experiment.alive[:, channel]
            ratio = found / noise[..., channel]
            noise[..., channel] *= smooth_ratio(ratio, counted, experiment.centres)[0]
        falling = (np.arange(lmax + 1).clip(1) / experiment.centres[:, None]) ** -0.5
        return cls(
            unit=np.sum(own.clip(0) * falling, axis=-1),
            cmb=model.signal(analysis.fiducial_cl * dl_per_cl(lmax)).clip(0),
            channel_noise=noise,
            modes=modes,
        )
