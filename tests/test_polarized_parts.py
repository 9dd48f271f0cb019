"""The parts of the run to r, each against an analytic result."""

from dataclasses import replace

import healpy as hp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcleak.infer.forecast import judge_forecast, summarise
from hpcleak.observe.resolution import Resolution
from hpcleak.separate.polarized.common_beam import (
    BeamChange,
    analysed_pixels,
    width_arcmin,
)
from hpcleak.separate.polarized.continuation import Continuation
from hpcleak.separate.polarized.fit import Blocks, fit_blocks
from hpcleak.separate.polarized.model import (
    CMB,
    WARMTH,
    BlockModel,
    Covariance,
    Leftover,
    Parameters,
)
from hpcleak.separate.polarized.moments import DUST_BEND, DUST_TILT, INDEX_MEAN, Passbands
from hpcleak.separate.polarized.noise import smooth_ratio
from hpcleak.separate.polarized.priors import prior_for
from hpcleak.separate.polarized.splits import sum_and_nulls
from hpcleak.sky.bandpass import Bandpass
from hpcleak.sky.foregrounds import typical_sed

GHZ = np.array([30.0, 70, 100, 150, 220, 350])
ELL = np.array([10.0, 40, 80])
PASSBANDS = Passbands.of([Bandpass.narrow(each) for each in GHZ])
MODEL = BlockModel(
    PASSBANDS, np.ones(6), np.repeat([0.3, 1e-3], 3), np.full((6, 6), 1e-3), GHZ > 50
)
PRIOR = prior_for(ELL, 0.01 * np.eye(6))


def test_the_moments_are_the_spectra_and_their_slopes():
    dust, synchrotron, tilt, bend, synchrotron_tilt = PASSBANDS.spectra(INDEX_MEAN)[:5]
    assert np.ptp(np.log(dust / typical_sed("dust", 1.54, 19.6)(GHZ))) < 1e-9
    assert np.ptp(np.log(synchrotron / typical_sed("synchrotron", -3.05)(GHZ))) < 1e-9
    assert synchrotron_tilt / synchrotron == pytest.approx(np.log(GHZ / 23))
    # Warmer dust differs by a tilt and a bend in equal parts.
    warmer = PASSBANDS.spectra(INDEX_MEAN + np.eye(5)[1] * 1e-6)[0]
    assert np.ptp(np.log((warmer - dust) / (tilt + bend))) < 1e-4


@given(st.integers(0, 2**32 - 1), st.booleans())
def test_the_models_derivatives_are_its_slopes(seed, has_template):
    rng, model = np.random.default_rng(seed), MODEL
    if has_template:
        leftover = Leftover(
            weights=0.01 * rng.standard_normal((6, 6)),
            spectrum=np.tile(PASSBANDS.spectra(INDEX_MEAN)[DUST_TILT], (6, 1)),
            missed=rng.uniform(0, 0.01, 6),
            foregrounds=np.zeros((6, 6, 6)),
            noise=np.zeros((6, 6, 6)),
            before=Parameters(PRIOR.mean, 6).local,
        )
        model = replace(MODEL, leftover=leftover)
    at = Parameters(PRIOR.mean + 0.1 * rng.standard_normal(PRIOR.mean.size), 6)
    step = 1e-6 * rng.standard_normal(at.vector.size)
    up, down = (Covariance(model, replace(at, vector=at.vector + s)).total for s in (step, -step))
    change = np.einsum("bp,bpij->bij", step[at.positions], Covariance(model, at).derivatives())
    assert change == pytest.approx((up - down) / 2, rel=1e-3, abs=1e-5 * np.abs(change).max())


def test_the_fit_finds_the_sky_that_made_its_sums_and_quotes_the_cmbs_scatter():
    truth = Parameters(PRIOR.mean.copy(), 6)
    truth.indices[0], truth.local[3:, CMB] = 1.6, 2.0
    total, rng = Covariance(MODEL, truth).total, np.random.default_rng(1)
    errors, quoted = [], []
    for _ in range(150):
        modes = np.linalg.cholesky(total) @ rng.standard_normal((6, 6, 2000))
        blocks = Blocks(modes @ modes.mT / 2000, np.full(6, 2000), np.tile(np.eye(6), (6, 1, 1)))
        fit = fit_blocks(MODEL, blocks, PRIOR)
        at, error = fit.covariance.at, Parameters(np.sqrt(np.diag(fit.errors)), 6)
        errors.append(at.local[3:, CMB] - 2)
        quoted.append(error.local[3:, CMB])
    assert fit.weights @ fit.covariance.gains == pytest.approx(1)
    assert abs(at.indices[0] - 1.6) < 3 * error.indices[0] < 0.3
    assert (np.abs(np.mean(errors, 0)) < 0.4 * np.mean(quoted, 0)).all()
    assert np.std(errors, 0) == pytest.approx(np.mean(quoted, 0), rel=0.3)


def test_a_tilt_that_the_temperature_cannot_make_is_put_down_to_the_index():
    """The Simons Observatory's bands cannot tell the two apart, so the prior decides."""
    passbands = Passbands.of([Bandpass.narrow(each) for each in (27, 39, 93, 145, 225, 280)])
    noise = 4e-5 * np.array([33, 22, 2.5, 2.8, 5.5, 14]) ** 2
    model = replace(MODEL, passbands=passbands, noise=np.tile(noise, (6, 1)))
    truth = Parameters(PRIOR.mean.copy(), 6)
    truth.local[:, [DUST_TILT, DUST_BEND, WARMTH]] = 2 * np.log(0.15), 2 * np.log(0.1), 0.05
    blocks = Blocks(Covariance(model, truth).total, np.full(6, 2000), np.tile(np.eye(6), (6, 1, 1)))
    first = fit_blocks(model, blocks, PRIOR)
    second = fit_blocks(model, blocks, PRIOR.cooled(first.covariance.at), first.covariance.at)
    before, after = (np.abs(f.covariance.at.local[3:, CMB] - 1).max() for f in (first, second))
    assert after < before / 2


@given(st.lists(st.floats(1, 3), min_size=2, max_size=5), st.integers(0, 1000))
def test_the_nulls_of_splits_hold_the_noise_of_their_best_sum(rms, seed):
    rng, known = np.random.default_rng(seed), np.ones(20_000, bool)
    sky = 30 * np.sin(np.arange(40_000) / 300).reshape(2, -1)
    splits = sky + np.array(rms)[:, None, None] * rng.standard_normal((len(rms), 2, 20_000))
    total, *nulls = sum_and_nulls(splits, known)
    best = 1 / np.sum(np.array(rms) ** -2)
    assert np.var(total - sky) == pytest.approx(best, rel=0.04)
    assert np.mean(np.square(nulls)) == pytest.approx(best, rel=0.04)


def test_a_ratio_is_smoothed_as_far_as_its_modes_allow():
    rng, ell, modes = np.random.default_rng(2), np.arange(30.0, 190, 10), np.full((2, 16), 800)
    scatter = rng.chisquare(modes) / modes
    flat, variance = smooth_ratio(1.3 * scatter, modes, ell)
    assert flat == pytest.approx(1.3, rel=0.03)
    assert variance == pytest.approx(2 / modes.sum(), rel=0.01)
    knee = 1 + (ell / 50) ** -3
    assert smooth_ratio(knee * scatter, modes, ell)[0] / knee == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("nside", [32, 64])
def test_beams_agree_up_to_the_edge_of_a_bright_masked_sky(nside):
    rng, (ell, m) = np.random.default_rng(3), hp.Alm.getlm(60)
    real, imaginary = rng.standard_normal((2, 2, ell.size)) * (ell > 1) / (ell + 1.0) ** 1.5
    known = np.abs(hp.pix2ang(nside, np.arange(12 * nside**2), lonlat=True)[1]) > 20
    inside, found, given = analysed_pixels(known, 32, 120), [], []
    for fwhm_arcmin in (40, 120):
        beam = hp.gauss_beam(np.radians(fwhm_arcmin / 60), 95, pol=True)[:, 2]
        assert width_arcmin(beam, 32) == pytest.approx(fwhm_arcmin)
        alm = (real + 1j * imaginary * (m > 0)) * beam[ell]
        maps = np.where(known, hp.alm2map_spin(list(alm), nside, 2, 60), np.nan)
        given.append(maps[:, known])
        found.append(BeamChange(Continuation.of(known, 220), beam, Resolution(32, 80, True))(maps))
    left = (found[0] - found[1]) / np.std(given[0] - given[1])
    latitude = np.abs(hp.pix2ang(32, np.arange(inside.size), lonlat=True)[1])
    assert np.std(left[:, inside]) < 0.2
    assert np.std(left[:, (latitude > 28) & (latitude < 80)]) < 0.05


@pytest.mark.parametrize(
    ("shift", "width", "skies", "words"),
    [(0, 1, 400, None), (0.8, 1, 400, "over half"), (0, 2, 400, "not calibrated"), (0, 1, 4, "50")],
)
def test_the_forecasts_verdict_quotes_the_interval(shift, width, skies, words):
    r = 1e-3 * (shift + np.random.default_rng(9).standard_normal((1, skies)))
    columns = {"r": r, "r_lo": r - width * 1e-3, "r_hi": r + width * 1e-3, "r_upper_95": r}
    columns |= {"is_detection": r > 1.96e-3, "foreground_shift": 0 * r + shift * 1e-3}
    verdict = judge_forecast(summarise(np.zeros(1), columns), skies)
    assert verdict.is_good == (words is None)
    assert f"σ(r) = {width * 1e-3:.2g}" in verdict.text
    assert (words or "At r = 0") in verdict.text
