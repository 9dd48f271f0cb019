"""From a polarized config to its experiment, its maps and its foregrounds."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray
from hpcleak.config.leakage import MAX_BAND_LIMIT, Prior
from hpcleak.config.polarized import PolarizedConfig
from hpcleak.errors import InputError
from hpcleak.io.hdf5 import is_current, open_file
from hpcleak.io.records import read_record
from hpcleak.observe.footprint import refuse_aliasing
from hpcleak.observe.observation import Observation
from hpcleak.observe.resolution import Resolution, resampled
from hpcleak.observe.skies import SkySource
from hpcleak.separate.polarized.common_beam import (
    CommonBeam,
    analysed_pixels,
    known_pixels,
    width_arcmin,
)
from hpcleak.separate.polarized.experiment import PolarizedExperiment, at_resolution
from hpcleak.separate.polarized.probed_channels import common_probes
from hpcleak.separate.polarized.separation import usable_combinations
from hpcleak.separate.polarized.sums import ChannelMaps
from hpcleak.separate.polarized.unstated import ChannelSearch
from hpcleak.sky.bins import Bins
from hpcleak.sky.foregrounds import nulled_spectra
from hpcleak.sky.frames import Frame
from hpcleak.sky.prior import PARAMETERS, SpectrumPrior
from hpcleak.sky.theory import Cosmology
from hpcleak.sky.transforms import draw_alm
from hpcleak.spectra.analysis import Analysis
from hpcleak.spectra.bands import choose_bands
from hpcleak.spectra.ranges import predicted_lmax
from hpcleak.stages.channels import ChannelReader, nulled_seds
from hpcleak.stages.foregrounds import load_foregrounds
from hpcleak.stages.inputs import load_mask, load_theory
from hpcleak.stages.leakage.inputs import load_prior
from hpcleak.stages.polarized.channels import (
    common_maps,
    stated_channels,
    with_own_noise,
)
from hpcleak.stages.polarized.declared import CALIBRATION_FOLDER, POLARIZED
from hpcleak.stages.polarized.matrices import under_one_matrix
from hpcleak.stages.polarized.probed import through_probes

log = logging.getLogger(__name__)
_SMALLEST_WINDOW = 1e-3


@dataclass(frozen=True, kw_only=True)
class PolarizedInputs:
    """`maps_uk` are the channels' files, or the foregrounds of simulated skies.

    Simulated skies are drawn at the common resolution, and do not pass `common_beam`; unless they
    are filtered, since a filter and a beam do not commute.
    """

    experiment: PolarizedExperiment
    delivered: Sequence[Observation]
    common_beam: CommonBeam
    search: ChannelSearch
    is_simulated: bool
    simulated_splits: int
    prior: SpectrumPrior
    maps_uk: ChannelMaps
    faults: tuple[str, ...]
    """Those that show in the files before they are cleaned."""
    frame: Frame | None

    def cmb_cl(self, r: float) -> FloatArray:
        parameters = np.where(np.array(PARAMETERS) == "r", r, self.prior.fiducial_parameters)
        return self.prior.spectra(parameters)

    @property
    def noise_simulations(self) -> int:
        """How many of the user's every channel has, of those channels that have any."""
        return min((len(c.noise_maps.maps) for c in self.delivered if c.noise_maps), default=0)

    @property
    def _skips_common_beam(self) -> bool:
        return self.is_simulated and self.delivered[0].matrix is None

    def _at_resolution(self, channel: int, maps: FloatArray) -> FloatArray:
        return maps if self._skips_common_beam else self.common_beam.changes[channel](maps)

    @property
    def _drawn(self) -> Sequence[Observation]:
        return self.experiment.channels if self._skips_common_beam else self.delivered

    def simulated_sky(self, seed: int, r: float, index: int) -> ChannelMaps:
        """The differences of equal splits are more maps of the noise."""
        purpose = f"polarized sky at r = {r!r}"
        sky = SkySource(self._drawn, self.cmb_cl(r), seed, purpose).sky(index)
        seen = [self._at_resolution(*each) for each in enumerate(sky.maps_uk)]
        maps = np.asarray(self.maps_uk) + seen
        if self.simulated_splits == 1:
            return maps
        nulls = range(1, self.simulated_splits)
        return [
            np.array([each, *(self.noise_of(number, index, sky.truth.rng) for _ in nulls)])
            for number, each in enumerate(maps)
        ]

    def first_sky(self, config: PolarizedConfig) -> ChannelMaps:
        """The maps whose results the run gives in full."""
        if config.simulated:
            return self.simulated_sky(config.seed, config.forecast.r[0], 0)
        return self.maps_uk

    def noise_of(self, channel: int, sky: int, rng: np.random.Generator) -> FloatArray:
        """At the common resolution: the user's simulation of that number, or else a draw."""
        given = (drawn := self._drawn[channel]).noise_maps
        return self._at_resolution(channel, given.maps[sky] if given else drawn.draw_noise(rng))

    def cmb_and_noise(
        self, r: float, streams: Sequence[np.random.Generator]
    ) -> tuple[list[FloatArray], list[FloatArray]]:
        """A map of each for every stream: the quietest channel's, filtered as its own maps are."""
        number, cl = self.common_beam.quietest, self.cmb_cl(r)
        channel = self.experiment.channels[number]
        if probes := common_probes(self.common_beam, number, self.experiment.mask):
            cmb = [probes.seen(probes.mix(cl, rng, 0)) for rng in streams]
        else:
            cmb = [channel.see(draw_alm(cl, rng), rng) for rng in streams]
        if self.delivered[number].noise_maps is None:
            return cmb, [*map(channel.draw_noise, streams)]
        return cmb, [self.noise_of(number, *each) for each in enumerate(streams)]


def is_forced(config: PolarizedConfig) -> bool:
    """A simulated sky has no fault, so a check that it fails by chance must not end a forecast."""
    return bool(config.posterior.force or config.simulated)


def _stored_analysis(config: PolarizedConfig) -> Analysis | None:
    """A run that has designed its filter keeps that filter's beam and mask."""
    path = config.output / CALIBRATION_FOLDER / "analysis.h5"
    if not path.exists():
        return None
    if not is_current(path, "analysis", POLARIZED.fixed(config, POLARIZED.settings(config))):
        return None
    with open_file(path, "analysis") as file:
        return read_record(file["analysis"], Analysis)


def _resolution(config: PolarizedConfig, beams: Sequence[FloatArray]) -> Resolution:
    """Near the channels' own beams, the cleaned noise stays close to white, as the filter likes."""
    fwhm_arcmin, nside = config.ilc.fwhm_arcmin, config.ilc.nside
    if fwhm_arcmin is None:
        fwhm_arcmin = float(np.median([width_arcmin(beam, nside) for beam in beams]))
    resolution = Resolution(nside, fwhm_arcmin, True)
    if resolution.window[2 * nside] < _SMALLEST_WINDOW:
        raise InputError(
            f"the {fwhm_arcmin:g}′ beam is almost 0 at ℓ = {2 * nside}, and cannot be deconvolved. "
            "Lower ilc.nside or ilc.fwhm_arcmin"
        )
    return resolution


def _fitted_bands(config: PolarizedConfig, bands: Bins) -> BoolArray:
    """What lies outside the user's own edges has no say in r."""
    is_fitted = np.full((2, len(bands)), config.bandpowers.edges is None)
    is_fitted[:, bands.reported] = True
    if config.ilc.fit_lmax is not None:
        is_fitted[1] &= bands.ell_min <= config.ilc.fit_lmax
    if not is_fitted[1].any():
        raise InputError("ilc.fit_lmax lies below the first of bandpowers.edges")
    return is_fitted


def _foregrounds(config: PolarizedConfig, beam: CommonBeam, frame: Frame | None) -> FloatArray:
    """A filter acts on them at each channel's own beam."""
    if (matrix := beam.channels[0].matrix) is None:
        return load_foregrounds(config, beam.resolution, frame)
    sharp = replace(beam.resolution, fwhm_arcmin=0.0)
    skies = zip(load_foregrounds(config, sharp, frame), beam.channels, beam.changes, strict=True)
    return np.array(
        [change(matrix(resampled(sky, c.beam, sharp.lmax, 3))) for sky, c, change in skies]
    )


def load_inputs(config: PolarizedConfig, *, check_probes: bool = False) -> PolarizedInputs:
    """Read and check every input. Probes are many, and a finished run has checked its own."""
    nside, stored = config.ilc.nside, _stored_analysis(config)
    mask, frame = load_mask(config.mask, nside)
    reader = ChannelReader(config.mask, frame, polarized=True)
    delivered = stated_channels(config, reader)
    if not config.simulated and (finest := max(each.nside for each in delivered)) > nside:
        mask, _ = load_mask(config.mask, finest)
    delivered, refilterings = under_one_matrix(config, delivered, mask)
    if config.is_probed:
        delivered = through_probes(config, delivered, mask, check=check_probes)
    known = known_pixels(mask, delivered)
    delivered = with_own_noise(config, reader, delivered, refilterings, known)
    beams = [each.beam for each in delivered]
    resolution = _resolution(config, [stored.beam] if stored else beams)
    widest_arcmin = max(resolution.fwhm_arcmin, *(width_arcmin(beam, nside) for beam in beams))
    if not (config.simulated or config.ilc.band_limited):
        theory_cl = load_theory(Cosmology(), MAX_BAND_LIMIT).lensed_scalar[1:3]
        refuse_aliasing(delivered, theory_cl, predicted_lmax(nside))
    mask = stored.input_mask if stored else analysed_pixels(known, nside, widest_arcmin)
    log.info("The mask keeps %.1f%% of the sky", 100 * mask.mean())
    bands = choose_bands(mask, config.bandpowers.width, config.bandpowers.edges)
    experiment = PolarizedExperiment(
        resolution=resolution,
        channels=[at_resolution(each, resolution) for each in delivered],
        mask=mask,
        bands=bands,
        nulled=nulled_spectra(nulled_seds(config.ilc.constraints), [c.bandpass for c in delivered]),
        is_fitted=_fitted_bands(config, bands),
    )
    usable_combinations(experiment, np.ones((2 * len(bands), len(delivered))))  # or refuses
    if config.simulated:
        log.info("The channels have no files, so the sky is simulated")
    common_beam = CommonBeam(delivered, known, resolution, widest_arcmin, refilterings)
    of_all = config.is_probed or config.forecast.scan_polynomials
    stated = [bool(of_all or each.observation_matrix) for each in config.channels]
    search = ChannelSearch(delivered, stated, known)
    maps_uk, faults = (
        (_foregrounds(config, common_beam, reader.frame), ())
        if config.simulated
        else common_maps(config, reader, common_beam, search)
    )
    return PolarizedInputs(
        experiment=experiment,
        delivered=delivered,
        common_beam=common_beam,
        search=search,
        is_simulated=config.simulated,
        simulated_splits=config.forecast.splits or 1,
        prior=load_prior(Prior(), resolution.lmax),
        maps_uk=maps_uk,
        faults=faults,
        frame=reader.frame,
    )
