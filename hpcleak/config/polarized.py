"""The config of the run from Q/U frequency maps to r."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hpcleak.config.base import MAX_CHANNELS, MAX_SPLITS, ConfigPath, Nside, Section
from hpcleak.config.channels import Channel, ChannelsConfig, Constraint
from hpcleak.config.leakage import Banding, FlatPriors, Range

MAX_POLARIZED_NSIDE = 256
PLANCK_LENSING_ERROR = 0.024  # Planck PR4: an amplitude of 1.004 ± 0.024 (Carron et al. 2022)


class PolarizedIlc(Section):
    nside: Nside = 64
    """The resolution of the analysis, from 8 to 256. Bandpowers and r use ℓ ≤ 1.5 Nside."""
    fwhm_arcmin: float | None = Field(None, ge=0, le=3600)
    """The beam that every channel is brought to. By default the median of their widths."""
    constraints: list[Constraint] = Field([], max_length=8)
    """Foreground spectra that the weights must null. One that is not quite the sky's leaves more
    than no constraint does."""
    fit_lmax: int | None = Field(None, ge=2)
    """B's foregrounds, and so its weights, are fitted on the bands up to the one that holds this
    ℓ. By default, on all."""
    band_limited: bool = False
    """The maps were simulated with no power above 3 Nside − 1 of their own Nside, so their pixels
    alias nothing however coarse they are."""

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if not 8 <= self.nside <= MAX_POLARIZED_NSIDE:
            raise ValueError(
                f"nside is from 8 to {MAX_POLARIZED_NSIDE}; the maps may come at any Nside"
            )
        return self


class CalibrationSkies(Section):
    realisations: int = Field(1200, ge=96, le=12_000)
    """Skies that calibrate the leakage filter. Raise it to extend a finished run."""
    filter_steps: int | None = Field(None, ge=1, le=5000)
    """Steps of the filter. By default, as many as the mask and the noise need."""


class CleanedPriors(FlatPriors):
    r: Range = (0.0, 1.0)
    """The flat prior on r."""
    lensing_amplitude: Range = (1.0, 1.0)
    """The flat prior on the lensing amplitude. Equal ends fix it, to within `lensing_error`."""
    lensing_error: float | None = Field(None, ge=0, le=1)
    """The Gaussian error of a fixed lensing amplitude. By default 0.024, which is Planck's."""
    marginalise_residual: bool = True
    """Take the foregrounds that the weights leave out of BB, and carry their error into r."""
    force: bool | None = None
    """Give r even for maps that fail a check, and mark it. `--force` sets this."""

    @model_validator(mode="after")
    def _one_lensing_prior(self) -> Self:
        if (
            self.lensing_error is not None
            and self.lensing_amplitude[0] != self.lensing_amplitude[1]
        ):
            raise ValueError("lensing_error is for a lensing_amplitude with equal ends")
        return self


class Forecast(Section):
    r: list[Annotated[float, Field(ge=0, le=10)]] = Field([0.0], min_length=1, max_length=16)
    """The true r of each set of skies. The results in full are those of the first sky."""
    skies: int = Field(100, ge=2, le=1_000_000)
    """Skies in each set. Raise it to extend a finished run."""
    splits: int | None = Field(None, ge=1, le=MAX_SPLITS)
    """Each channel comes as this many splits of equal depth, which measure its noise."""
    scan_polynomials: int | None = Field(None, ge=1, le=16)
    """The map-maker takes this many polynomials out of each scan: 1 for its mean, 2 for its slope
    too, and so on. Scans run along rings of constant latitude in the mask's frame."""
    scan_length_deg: float | None = Field(None, ge=1, le=360)
    """The longitude that a scan covers. By default 45, and 360 is a whole ring."""

    @model_validator(mode="after")
    def _scans_are_filtered(self) -> Self:
        if self.scan_length_deg and not self.scan_polynomials:
            raise ValueError("scan_length_deg needs scan_polynomials")
        return self


class PolarizedChannel(Channel):
    observation_matrix: ConfigPath | list[ConfigPath] | None = None  # type: ignore[assignment]

    @model_validator(mode="after")
    def _a_matrix_for_each_split(self) -> Self:
        if isinstance(given := self.observation_matrix, list) and len(given) != len(self.files):
            raise ValueError(
                f"observation_matrix lists {len(given)} files for {len(self.files)} splits. "
                "Give one for each split, or one path for all"
            )
        return self

    @property
    def matrix_files(self) -> Sequence[Path | None]:
        """One for all splits, or one for each."""
        given = self.observation_matrix
        return given if isinstance(given, list) else [given]


class PolarizedConfig(ChannelsConfig):
    polarized: ClassVar[bool] = True

    unsupported_keys: ClassVar[tuple[str, ...]] = ("mask",)
    supported_keys: ClassVar[tuple[str, ...]] = (
        "observation_matrix",
        "processed_probes",
        "noise_simulations",
        "noise_simulations_unit",
    )

    job: Literal["polarized"] = "polarized"
    stokes: Literal["QU"] = "QU"
    """Marks a config as this job."""
    channels: list[PolarizedChannel] = Field(min_length=1, max_length=MAX_CHANNELS)  # type: ignore[assignment]
    ilc: PolarizedIlc = PolarizedIlc()
    simulate: CalibrationSkies = CalibrationSkies()
    bandpowers: Banding = Banding()
    posterior: CleanedPriors = CleanedPriors()
    forecast: Forecast = Forecast()
    """For channels without files."""

    @model_validator(mode="after")
    def _fits_the_job(self) -> Self:
        if self.recipe == "paper":
            raise ValueError("no paper goes from frequency maps to r: leave recipe out")
        if self.posterior.r[0] == self.posterior.r[1]:
            raise ValueError("posterior.r must be a range, and not one value")
        if not self.simulated and self.forecast != Forecast():
            raise ValueError("forecast is for channels without files")
        if self.simulated and max(self.forecast.r) >= self.posterior.r[1]:
            raise ValueError(f"forecast.r must lie below posterior.r's end, {self.posterior.r[1]}")
        for each, key in product(self.channels, self.supported_keys):
            if self.simulated and getattr(each, key):
                raise ValueError(
                    f"a forecast cannot use {key}. Give the channels maps, or describe the noise "
                    "with its keys and the filter with forecast.scan_polynomials"
                )
        needed = 1 + sum(1 + each.first_moment for each in self.ilc.constraints)
        if (frequencies := len({each.frequency_ghz for each in self.channels})) < needed:
            raise ValueError(
                f"keeping the CMB and meeting ilc.constraints takes {needed} frequencies, and "
                f"there are {frequencies}. Add channels, or set fewer ilc.constraints"
            )
        return self

    @model_validator(mode="after")
    def _probes_fit(self) -> Self:
        for each in self.channels if self.is_probed else ():
            if not each.processed_probes:
                raise ValueError(
                    f"channel {each.title} has no processed_probes. Foregrounds cancel only under "
                    "one filter, so every channel needs them"
                )
            if not (each.states_noise or each.noise_simulations):
                raise ValueError(
                    f"channel {each.title}: processed_probes needs noise_simulations or the noise "
                    "keys. With splits, rough ones will do"
                )
        if self.is_probed and self.mask.rotate_maps:
            raise ValueError("processed_probes needs a mask in the maps' own frame")
        return self

    @property
    def has_matrices(self) -> bool:
        return any(each.observation_matrix for each in self.channels)

    @property
    def is_probed(self) -> bool:
        return any(each.processed_probes for each in self.channels)
