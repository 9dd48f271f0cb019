"""Polarized channels on the sky that they share, and the noise that weights leave of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.observe.observation import Observation
from hpcleak.observe.resolution import Resolution
from hpcleak.separate.polarized.moments import Passbands
from hpcleak.separate.weights import live_channels
from hpcleak.sky.bins import Bins
from hpcleak.sky.instrument import Noise, gaussian_beam
from hpcleak.sky.pixels import regrade
from hpcleak.sky.transforms import analyse, scaled, synthesise
from hpcleak.spectra.ranges import summary_lmax


@dataclass(frozen=True, kw_only=True)
class PolarizedExperiment:
    """`channels` are at `resolution`, and the weights are orthogonal to the rows of `nulled`.

    The foregrounds are fitted on the bands that `is_fitted` marks, of shape (E B, bands).
    """

    resolution: Resolution
    channels: Sequence[Observation]
    mask: BoolArray
    bands: Bins
    nulled: FloatArray
    is_fitted: BoolArray

    @cached_property
    def passbands(self) -> Passbands:
        return Passbands.of([each.bandpass for each in self.channels])

    @property
    def centres(self) -> FloatArray:
        return (self.bands.ell_min + self.bands.ell_max) / 2

    @cached_property
    def alive(self) -> BoolArray:
        """Shape (bands, channels): a channel drops out where its beam has died."""
        return live_channels(self.channels, self.bands)

    @cached_property
    def noise_cl(self) -> FloatArray:
        return np.array([channel.noise.cl for channel in self.channels])

    def per_ell(self, weights: FloatArray) -> FloatArray:
        """Weights as (E B, channels, ℓ from 0), and 0 below ℓ = 2."""
        return weights.swapaxes(-1, -2) @ self.bands.members(self.resolution.lmax, open_ended=True)


def at_resolution(channel: Observation, resolution: Resolution) -> Observation:
    """With the difference between the noise of Q and of U, but without any maps."""
    found = resolution.channel(channel)
    anisotropy = channel.noise.anisotropy
    if anisotropy is not None:
        anisotropy = on_grid(channel, resolution.nside).noise.anisotropy
    noise = replace(found.noise, anisotropy=anisotropy)
    return replace(found, noise=noise, noise_maps=None, probes=None)


def on_grid(channel: Observation, nside: int) -> Observation:
    """With its pixels averaged, and its beam as it is."""
    noise, variance = channel.noise, channel.relative_variance
    if noise.anisotropy is not None:
        weights = np.where(np.isfinite(variance), variance, 0)
        mean = regrade(noise.anisotropy * weights, nside) / regrade(weights, nside).clip(1e-30)
        noise = replace(noise, anisotropy=mean)
    noise = replace(noise, relative_variance=regrade(variance, nside))
    return replace(channel, mask=regrade(channel.mask, nside) == 1, noise=noise)


def mean_depth(channels: Sequence[Observation]) -> FloatArray:
    """The inverse of their mean relative variance. It is 0 where any of them saw nothing."""
    return 1 / np.mean([each.relative_variance for each in channels], axis=0)


def weighted_map(
    experiment: PolarizedExperiment, weights: FloatArray, maps: FloatArray, *, iterations: int
) -> FloatArray:
    """The sum of masked channels, with each band of E and of B under its own weights.

    One set of weights is applied in pixels. What the others change is all that is split into E and
    B on the cut sky, and it holds nothing that all the sets treat alike, such as the CMB.
    """
    lmax, common = experiment.resolution.lmax, weights[1, experiment.bands.start]
    changes, maps = experiment.per_ell(weights - common).swapaxes(0, 1), maps.astype(np.float32)
    alm = sum(
        scaled(analyse(each, lmax, iterations=iterations), change)
        for each, change in zip(maps, changes, strict=True)
    )
    changed = synthesise(np.asarray(alm), experiment.resolution.nside)
    return np.tensordot(common.astype(np.float32), maps, 1) + changed


def _or_zeros(anisotropy: FloatArray | None) -> FloatArray:
    return np.zeros((2, 1)) if anisotropy is None else anisotropy


def cleaned_observation(
    experiment: PolarizedExperiment, weights: FloatArray, residual_cl: FloatArray | float = 0.0
) -> Observation:
    """The cleaned map. Its `noise` designs the filter, and its skies carry each channel's part.

    `residual_cl`, in each pixel, counts as more noise in that design: bright sky weighs less.
    """
    resolution = experiment.resolution
    left_cl = experiment.per_ell(weights) ** 2 * experiment.noise_cl
    parts: dict[bytes, Noise] = {}  # channels with one hit map need only one transform
    for cl, channel in zip(left_cl.swapaxes(0, 1), experiment.channels, strict=True):
        anisotropy = channel.noise.anisotropy
        key = channel.relative_variance.tobytes() + _or_zeros(anisotropy).tobytes()
        cl = cl + parts[key].excess_cl if key in parts else cl
        parts[key] = Noise(0.0, cl, channel.relative_variance, anisotropy=anisotropy)
    measured = slice(2, summary_lmax(resolution.nside) + 1)
    shares = [part.excess_cl[1, measured].sum() for part in parts.values()]
    patterns = [part.pattern(resolution.nside) for part in parts.values()]
    variance = np.average(patterns, axis=0, weights=shares)
    variance += residual_cl / left_cl[1].sum(0)[measured].min()
    depth = np.mean(1 / variance[experiment.mask])
    bb_cl = left_cl[1].sum(0) / depth
    white_cl = float(bb_cl[measured].min())
    anisotropy = None
    if any(part.anisotropy is not None for part in parts.values()):
        stretches = np.broadcast_arrays(*(_or_zeros(part.anisotropy) for part in parts.values()))
        anisotropy = np.average(stretches, axis=0, weights=shares)
    return Observation(
        mask=experiment.mask,
        beam=gaussian_beam(resolution.fwhm_arcmin, resolution.lmax, polarized=True),
        noise=Noise(white_cl, (bb_cl - white_cl).clip(0), variance * depth, anisotropy=anisotropy),
        noise_parts=list(parts.values()),
        matrix=experiment.channels[0].matrix,
        temperature_cl=experiment.channels[0].temperature_cl,
    )
