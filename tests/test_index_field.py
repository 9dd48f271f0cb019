"""The Wiener filter of the dust's index, against dense algebra on healpy's transforms."""

import healpy as hp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hpcleak.separate.polarized.index_field import IndexFilter

LAW = np.array([np.log(1e-5), -2.4])


def drawn(cl, rng):
    ell, m = hp.Alm.getlm(len(cl) - 1)
    real, imaginary = rng.standard_normal((2, ell.size))
    return np.where(m, (real + 1j * imaginary) / 2**0.5, real) * np.sqrt(cl[ell])


def field_cl(lmax, law=LAW):
    return np.exp(law[0]) * ((np.arange(lmax + 1) + 1) / 21) ** law[1]


def observed(nside, sigma, seed):
    """A filter with the true law; the field; and a map of the dust times it, with white noise."""
    rng, lmax = np.random.default_rng(seed), 2 * nside
    ell = np.arange(lmax + 1)
    latitude = hp.pix2ang(nside, np.arange(12 * nside**2), lonlat=True)[1]
    e_b = [drawn((ell > 1) * (ell < nside) * (ell + 1.0) ** -2.5, rng) for _ in "EB"]
    dust = np.array(hp.alm2map_spin(e_b, nside, 2, lmax)) * (np.abs(latitude) > 15)
    field = hp.alm2map(drawn(field_cl(lmax), rng), nside)
    tilt = dust * field + sigma * rng.standard_normal(dust.shape) * dust.any(0)
    noise_cl = np.full((2, lmax + 1), sigma**2 * hp.nside2pixarea(nside))
    wiener = IndexFilter(dust.astype(np.float32), noise_cl, np.tile(ell > 1, (2, 1)), LAW)
    return wiener, field, tilt


def e_and_b(maps, lmax):
    return hp.map2alm([0 * maps[0], *maps], lmax, iter=0)[1:].astype(np.complex64)


@settings(max_examples=3, deadline=None)
@given(st.integers(0, 2**32 - 1))
def test_the_field_is_the_least_squares_one(seed):
    wiener, truth, tilt = observed(8, 0.02, seed)
    (ell, m), cl = hp.Alm.getlm(16), field_cl(16)
    per_mode = np.where(m, 2**0.5, 1)
    units = np.diag(np.sqrt(cl[ell]) / per_mode)
    fields = np.array([hp.alm2map(each + 0j, 8) for each in (*units, *1j * units[m > 0])])

    def whitened(maps):
        alm = (e_and_b(maps, 16) * per_mode / np.sqrt(wiener.noise_cl[0, 2])).ravel()
        return np.r_[alm.real, alm.imag]

    design = np.array([whitened(wiener.dust * each) for each in fields])
    right = np.linalg.solve(np.eye(len(design)) + design @ design.T, design @ whitened(tilt))
    right, found = right @ fields, wiener.field(wiener.solve(e_and_b(tilt, 16)), 8)
    assert np.std(wiener.dust * (found - right)) < 0.2 * np.std(wiener.dust * (right - truth))


@pytest.mark.parametrize("guess", [0.2, 5])
def test_the_law_is_found_from_a_poor_guess(guess):
    """In a map deep enough for the guess to have no say."""
    laws = []
    for seed in range(8):
        true, _, tilt = observed(32, 0.03, seed)
        poor = IndexFilter(
            true.dust, true.noise_cl, true.is_used, np.add(LAW, [np.log(guess), -0.2])
        )
        laws.append(poor.best_law(e_and_b(tilt, 64), np.random.default_rng(seed + 10)))
    assert np.mean(laws, 0) == pytest.approx(LAW, abs=0.25)


def test_simulations_miss_as_much_of_a_field_as_a_real_map_does():
    real, simulated = [], []
    for seed in range(6):
        wiener, truth, tilt = observed(32, 0.1, seed)
        real.append(wiener.dust * (truth - wiener.field(wiener.solve(e_and_b(tilt, 64)), 32)))
        unit, _, found = wiener.simulated(np.random.default_rng(seed + 10))
        simulated.append(wiener.dust * wiener.field(unit - found, 32))
    assert np.var(simulated) == pytest.approx(np.var(real), rel=0.1)
    assert np.var(real) < 0.5 * np.var(wiener.dust * truth)
