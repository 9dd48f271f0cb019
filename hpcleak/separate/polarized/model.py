"""The covariance of the channels' modes in each band, as a function of what is not known.

A block is one band of E or of B. Its covariance is the CMB's, the foregrounds' moments' and the
noise's. Some parameters are shared by all blocks, and each block has `LOCALS` more of its own.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcleak.arrays import BoolArray, FloatArray, IntArray
from hpcleak.separate.polarized.moments import (
    DUST,
    DUST_BEND,
    DUST_SQUARE,
    DUST_TILT,
    INDEX_MEAN,
    IS_DUST,
    MISSED_TILT,
    SYNCHROTRON,
    SYNCHROTRON_SQUARE,
    SYNCHROTRON_TILT,
    Passbands,
)

MOMENTS = IS_DUST.size
# A block's parameters are the logarithm of each moment's power, and then these: the logarithm of
# a factor on the noise that is only stated, artanh of the correlation of dust and synchrotron, the
# share of the dust's tilt that its temperature makes, and the CMB's power over the fiducial.
NOISE, CORRELATION, WARMTH, CMB, LOCALS = range(MOMENTS, MOMENTS + 5)
# From those parameters to the logarithms of the powers. A tilt's power is given as a share of its
# foreground's. The bend's is given over the tilt's, and that of a tilt's square over its square.
_LN_POWERS = np.eye(MOMENTS)
_LN_POWERS[:, DUST], _LN_POWERS[:, SYNCHROTRON] = IS_DUST, ~IS_DUST
_LN_POWERS[DUST_BEND, DUST_TILT] = 1
_LN_POWERS[[DUST_SQUARE, SYNCHROTRON_SQUARE], [DUST_TILT, SYNCHROTRON_TILT]] = 2
_LN_POWERS[MISSED_TILT, DUST] = 0
_OF_WHOLE_TILT = _LN_POWERS[:, DUST_TILT] * (np.arange(MOMENTS) != DUST_TILT)
_TILTS, _FOLLOWED = [DUST_TILT, MISSED_TILT], [DUST_BEND, DUST_SQUARE]
_STEP = 1e-7


@dataclass(frozen=True)
class Parameters:
    """Views of one vector. `local` has the shape (blocks, LOCALS)."""

    vector: FloatArray
    channels: int

    @property
    def shared(self) -> int:
        return INDEX_MEAN.size + 2 * self.channels

    @property
    def indices(self) -> FloatArray:
        return self.vector[: INDEX_MEAN.size]

    @property
    def ln_gains(self) -> FloatArray:
        return self.vector[INDEX_MEAN.size :][: self.channels]

    @property
    def ln_noise(self) -> FloatArray:
        """Of each channel's noise power, over that which the model was given."""
        return self.vector[self.shared - self.channels : self.shared]

    @property
    def local(self) -> FloatArray:
        return self.vector[self.shared :].reshape(-1, LOCALS)

    @property
    def positions(self) -> IntArray:
        """Where each block's parameters lie in the vector, the shared ones first."""
        own = self.shared + np.arange(self.local.size).reshape(self.local.shape)
        return np.hstack([np.tile(np.arange(self.shared), (len(own), 1)), own])


@dataclass(frozen=True, kw_only=True)
class Leftover:
    """How the model changes when a template of the dust's tilt has been taken out.

    The template was made of the channels under `weights`, and taken out with `spectrum`; both are
    for gains of 1, and have a row for each block. It is expected to miss the power `missed`. It
    follows the other foregrounds and the noise a little, which adds `foregrounds` and `noise` to
    their covariances. `before` holds the blocks' parameters as they were fitted without it.
    """

    weights: FloatArray
    spectrum: FloatArray
    missed: FloatArray
    foregrounds: FloatArray
    noise: FloatArray
    before: FloatArray

    def spectra(self, whole: FloatArray) -> FloatArray:
        """Any moment of the dust is the dust times a field, so the template takes all it sees."""
        left = whole.copy()
        left[:, _FOLLOWED] -= whole[:, _FOLLOWED] @ self.weights[..., None] * self.spectrum[:, None]
        left[:, _TILTS] = (self.spectrum - self.before[:, [WARMTH]] * left[:, DUST_BEND])[:, None]
        return left


@dataclass(frozen=True)
class BlockModel:
    """`unit` is each block's band sum for D_ℓ = 1 µK², and `cmb` that for the fiducial CMB.

    `noise` has the shape (blocks, channels). `is_stated` marks the channels whose noise no splits
    have measured.
    """

    passbands: Passbands
    unit: FloatArray
    cmb: FloatArray
    noise: FloatArray
    is_stated: BoolArray
    leftover: Leftover | None = None

    @cached_property
    def powers(self) -> tuple[FloatArray, FloatArray]:
        """The moments' powers are exp(this matrix times a block's parameters), times these."""
        matrix, factors = _LN_POWERS.copy(), np.outer(self.unit, np.ones(MOMENTS))
        factors[:, MISSED_TILT] = self.leftover.missed if self.leftover else 0
        if self.leftover:
            matrix[:, DUST_TILT] -= _OF_WHOLE_TILT
            factors *= np.exp(np.outer(self.leftover.before[:, DUST_TILT], _OF_WHOLE_TILT))
        return matrix, factors


@dataclass(frozen=True)
class Covariance:
    """The model at one set of parameters. Matrices have the shape (blocks, channels, channels)."""

    model: BlockModel
    at: Parameters

    @cached_property
    def gains(self) -> FloatArray:
        return np.exp(self.at.ln_gains)

    def _spectra_at(self, indices: FloatArray) -> FloatArray:
        """Shape (blocks, moments, channels)."""
        spectra = np.tile(self.model.passbands.spectra(indices), (len(self.at.local), 1, 1))
        if self.model.leftover:
            spectra = self.model.leftover.spectra(spectra)
        spectra[:, _TILTS] += self.at.local[:, WARMTH, None, None] * spectra[:, [DUST_BEND]]
        return spectra * self.gains

    @cached_property
    def spectra(self) -> FloatArray:
        return self._spectra_at(self.at.indices)

    @cached_property
    def rms(self) -> FloatArray:
        matrix, factors = self.model.powers
        return np.sqrt(np.exp(self.at.local[:, :MOMENTS] @ matrix.T) * factors)

    @cached_property
    def weighted(self) -> FloatArray:
        """The moments' covariance, times their spectra."""
        scaled = self.rms[..., None] * self.spectra
        scaled[:, :2] += np.tanh(self.at.local[:, CORRELATION, None, None]) * scaled[:, 1::-1]
        return self.rms[..., None] * scaled

    @cached_property
    def foregrounds(self) -> FloatArray:
        leftover = self.model.leftover
        return self.spectra.mT @ self.weighted + (leftover.foregrounds if leftover else 0)

    @property
    def higher_moments(self) -> FloatArray:
        """The spectra of all but dust and synchrotron themselves, each times its rms."""
        return (self.rms[..., None] * self.spectra)[:, DUST_TILT:]

    def left_by(self, weights: FloatArray, block: int) -> FloatArray:
        """What these weights leave of a block's dust and of its synchrotron, each on its own."""
        left = (self.rms[block] * (self.spectra[block] @ weights)) ** 2
        return np.array([left[IS_DUST].sum(), left[~IS_DUST].sum()])

    @cached_property
    def noise(self) -> FloatArray:
        """Each channel's own."""
        shared = np.outer(self.at.local[:, NOISE], self.model.is_stated)
        return self.model.noise * np.exp(self.at.ln_noise + shared)

    @cached_property
    def signal(self) -> FloatArray:
        cmb = self.at.local[:, CMB] * self.model.cmb
        return self.foregrounds + cmb[:, None, None] * np.outer(self.gains, self.gains)

    @cached_property
    def noise_matrix(self) -> FloatArray:
        leftover, own = self.model.leftover, self.noise[:, :, None] * np.eye(self.gains.size)
        return own + (leftover.noise if leftover else 0)

    @cached_property
    def total(self) -> FloatArray:
        return self.signal + self.noise_matrix

    def derivatives(self) -> FloatArray:
        """By each of `Parameters.positions`: (blocks, parameters, channels, channels)."""
        spectra, weighted, eye = self.spectra, self.weighted, np.eye(self.gains.size)
        steps = _STEP * np.eye(INDEX_MEAN.size)
        by_index = [self._spectra_at(self.at.indices + step) - spectra for step in steps]
        slope = self.rms[:, :2].prod(1) / np.cosh(self.at.local[:, CORRELATION]) ** 2
        cmb = self.model.cmb[:, None] * self.gains / 2
        left = np.stack([slope[:, None] * spectra[:, DUST], spectra[:, DUST_BEND], cmb], 1)
        tilts = weighted[:, _TILTS].sum(1)
        right = np.stack(np.broadcast_arrays(spectra[:, SYNCHROTRON], tilts, self.gains), 1)
        halves = np.concatenate(
            [
                np.stack(by_index, 1).mT @ weighted[:, None] / _STEP,
                eye[:, :, None] * self.signal[:, :, None],
                self.noise[:, :, None, None] * (eye[:, :, None] * eye[:, None] / 2),
                (self.model.powers[0].T[:, None] * spectra.mT[:, None] / 2) @ weighted[:, None],
                (self.noise * self.model.is_stated / 2)[:, None, None] * eye,
                left[..., None] * right[:, :, None],
            ],
            axis=1,
        )
        return halves + halves.mT
