"""The run to r on healpy's skies: its errors, and the faults that a config does not state."""

from dataclasses import astuple, replace

import healpy as hp
import numpy as np
import pytest
from polarized_skies import BANDS, Experiment, turn
from scipy import sparse
from tiny_runs import write_config

import hpcleak
from hpcleak.infer.cleaning import cleaned_map
from hpcleak.separate.polarized.index_maps import index_maps
from hpcleak.separate.polarized.sums import first_maps
from hpcleak.sky.foregrounds import Sed, built_in_foregrounds
from hpcleak.sky.transforms import dl_per_cl
from hpcleak.stages.polarized.run import polarized

PLAIN = Experiment()
SPLIT = Experiment(shares=(0.6, 0.25, 0.15), bandwidth=0.3)
SKIES = 80


def cleaner_of(experiment, folder, change=lambda values: values):
    values = change(experiment.write(folder, experiment.sky(0.0, 0)))
    polarized(hpcleak.load_config(write_config(folder, values)))
    return hpcleak.Cleaner(folder / "run")


@pytest.fixture(scope="module")
def cleaner(tmp_path_factory):
    return cleaner_of(PLAIN, tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def cleaned(cleaner):
    return [cleaner.clean(PLAIN.sky(0.0, seed)) for seed in range(1, SKIES + 1)]


def sigma(found):
    return (found.likeliest.hi - found.likeliest.lo) / 2


def shifts(found, cleaned):
    """Of r, in σ, from that of the same skies with no fault."""
    pairs = zip(found, cleaned, strict=False)
    return np.array([(a.likeliest.r - b.likeliest.r) / sigma(b) for a, b in pairs])


def test_r_is_unbiased_and_its_error_is_its_scatter(cleaned):
    r = np.array([each.likeliest.r for each in cleaned])
    assert abs(r.mean()) < (0.4 + 2 / np.sqrt(SKIES)) * r.std()
    assert np.sqrt(np.mean(r**2)) == pytest.approx(np.mean([*map(sigma, cleaned)]), rel=0.25)
    assert np.mean([each.posterior.is_detection for each in cleaned]) <= 0.05


def test_tensors_are_found(cleaner):
    found = [cleaner.clean(PLAIN.sky(0.05, seed)) for seed in range(12)]
    error = np.mean([sigma(each) for each in found]) / np.sqrt(len(found))
    assert np.mean([each.likeliest.r for each in found]) == pytest.approx(0.05, abs=3 * error)
    assert error < 0.004
    assert all(each.posterior.is_detection for each in found)


def test_the_bandpowers_are_unbiased_and_their_errors_are_their_scatter(cleaned):
    found = [each.bandpowers for each in cleaned]
    theory = np.pad(PLAIN.theory.lensed_scalar[1:3], ((0, 1), (0, 0)))
    theory = (theory * dl_per_cl(PLAIN.lmax))[:, : found[0].windows.shape[-1]]
    truth = np.einsum("xbl,xl->xb", found[0].windows, theory)
    errors = np.mean([np.sqrt(np.diag(each.covariance)).reshape(3, -1) for each in found], 0)
    pulls = (np.array([each.dl_uk2 for each in found]) - truth) / errors
    # One Galaxy lies under all these skies, so a band's share of its residual shows as an offset.
    assert np.sqrt(np.mean(pulls.mean(0) ** 2)) < 0.4
    assert np.sqrt(np.mean(pulls**2, axis=(0, 2))) == pytest.approx(1, abs=0.2)
    assert np.sqrt(np.mean(pulls[..., found[0].ell_min < 15] ** 2)) == pytest.approx(1, abs=0.2)


def test_the_residual_would_look_like_r_if_it_were_left_in(cleaner, cleaned):
    plain = replace(cleaner.cleaning, marginalises_residual=False)
    skies = (cleaner.at_one_resolution(PLAIN.sky(0.0, seed)) for seed in range(1, 9))
    found = [plain.clean(plain.cross_sums(each), force=True) for each in skies]
    assert shifts(found, cleaned).mean() > 0.5


def test_the_map_is_the_cmb_and_no_more_than_the_noise_that_the_weights_leave(cleaner):
    resolution, mask = cleaner.inputs.experiment.resolution, cleaner.inputs.experiment.mask
    maps = turn(PLAIN.sky(0.0, 1, noise=1e-3), np.ones(6))
    noise = PLAIN.sky(0.0, 1) - PLAIN.sky(0.0, 1, noise=1e-3)
    found = cleaned_map(cleaner.clean(maps + noise), first_maps(cleaner.at_one_resolution(maps)))
    truth = PLAIN.seen(PLAIN.cmb_alm(0.0, 1), resolution.fwhm_arcmin)[:, mask]
    assert np.isnan(found[:, ~mask]).all()
    assert np.sum(found[:, mask] * truth) / np.sum(truth**2) == pytest.approx(1, abs=0.03)
    assert np.std(found[:, mask] - truth) < 0.12 * truth.std()


def test_what_lies_under_the_mask_has_no_effect(cleaner, cleaned):
    maps = np.where(np.abs(PLAIN.latitude) > 20, PLAIN.sky(0.0, 1), hp.UNSEEN)
    assert cleaner.clean(maps).likeliest == cleaned[0].likeliest


@pytest.mark.parametrize("noise", [1.1, 0.9, np.array([1, 1, 1, 1.1, 1, 1])])
def test_misstated_noise_is_fitted(cleaner, cleaned, noise):
    found = [cleaner.clean(PLAIN.sky(0.0, seed, noise=noise)) for seed in range(1, 9)]
    assert abs(shifts(found, cleaned).mean()) < 0.25
    levels = np.mean([each.separation.noise_ratio**0.5 for each in found], axis=0)
    assert levels[1:4] == pytest.approx((noise * np.ones(6))[1:4], rel=0.025)


@pytest.mark.parametrize("degrees", [np.ones(6), np.array([1, -0.6, 0.3, -1, 0.8, -0.2])])
def test_angles_are_measured_and_taken_out(cleaner, cleaned, degrees):
    found = [cleaner.clean(turn(PLAIN.sky(0.0, seed), degrees)) for seed in range(1, 13)]
    assert np.abs(shifts(found, cleaned)).max() < 0.2
    pulls = [(each.angles.degrees - degrees) / each.angles.error_deg for each in found]
    assert np.sqrt(np.mean(np.square(pulls))) == pytest.approx(1, abs=0.45)
    assert found[0].angles.error_deg[3] < 0.25
    assert "were taken out" in found[0].verdict.text
    assert "were taken out" not in cleaned[0].verdict.text


def test_gains_are_fitted(cleaner, cleaned):
    gains = np.array([1.03, 0.97, 1.02, 0.98, 1.03, 0.97])
    skies = (PLAIN.sky(0.0, seed) * gains[:, None, None, None] for seed in range(1, 9))
    found = [cleaner.clean(each) for each in skies]
    assert abs(shifts(found, cleaned).mean()) < 0.3
    ratios = [each.separation.gains[2] / each.separation.gains[3] for each in found]
    assert np.mean(ratios) == pytest.approx(gains[2] / gains[3], abs=0.008)


def spoiled(channels, factor):
    def spoil(maps):
        maps[channels] *= np.reshape(factor, (-1, 1))
        return maps

    return spoil


def in_another_frame(maps):
    maps[3, 0] = hp.Rotator(coord="GC").rotate_map_alms([0 * maps[3, 0, 0], *maps[3, 0]], False)[1:]
    return maps


def scan_filter():
    """Takes most of each ring's mean out of Q or of U, in eight parts."""
    theta, phi = hp.pix2ang(32, np.arange(12 * 32**2))
    scan = np.unique(np.c_[theta, phi // (np.pi / 4)], axis=0, return_inverse=True)[1].ravel()
    member = sparse.csr_array((np.ones(scan.size), (scan, np.arange(scan.size))))
    means = member.T @ sparse.diags_array(1 / member.sum(1)) @ member
    return sparse.csr_array(sparse.eye_array(scan.size) - 0.9 * means)


def filtered(maps):
    return (maps.reshape(-1, maps.shape[-1]) @ scan_filter().T).reshape(maps.shape)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (spoiled(slice(None), 1e-3), "every channel.*unit"),
        (spoiled(slice(None), 1e3), "every channel.*unit"),
        (spoiled(slice(None), 1e6), "every channel.*unit"),
        (spoiled(2, 1e-3), "channel 100 has.*unit"),
        (spoiled(0, 1e3), "channel 40 has.*unit"),
        (spoiled(5, 1e3), "channel 340 has.*unit"),
        (spoiled(4, 0.33), "channel 220 .*unit"),
        (spoiled(2, 0.78), "channel 100 .*unit"),
        (spoiled(slice(None), [1, -1]), "every channel.*IAU"),
        (spoiled(0, [1, -1]), "channel 40 has U.*IAU"),
        (spoiled(3, [1, -1]), "channel 140 has U.*IAU"),
        (spoiled(5, [1, -1]), "channel 340 has U.*IAU"),
        (in_another_frame, "channel 140 has.*frame"),
        (filtered, "filter"),
    ],
)
def test_what_cannot_be_fitted_is_refused_with_its_cause(cleaner, spoil, words):
    with pytest.raises(hpcleak.InputError, match=words):
        cleaner.clean(spoil(PLAIN.sky(0.0, 1)))


def test_a_forced_sky_is_marked(cleaner):
    verdict = cleaner.clean(spoiled(3, [1, -1])(PLAIN.sky(0.0, 1)), force=True).verdict
    assert not verdict.is_good
    assert verdict.text.startswith("FORCED")


def test_maps_of_another_shape_or_footprint_are_refused(cleaner):
    maps = PLAIN.sky(0.0, 1)
    for wrong in (maps[:5], maps[:, 0], maps[..., :3072], maps[:, :, :1], 1.0):
        with pytest.raises(hpcleak.InputError, match=r"shape|6 channels"):
            cleaner.clean(wrong)
    maps[1, 0, :, :3] = hp.UNSEEN
    with pytest.raises(hpcleak.InputError, match="channel 70 lacks 3 pixels"):
        cleaner.clean(maps)


def test_unequal_splits_and_wide_bands_need_no_noise_keys(tmp_path, cleaned):
    def without_noise(values):
        for channel in values["channels"]:
            del channel["noise_uk_arcmin"], channel["hits_file"]
        return values

    cleaner = cleaner_of(SPLIT, tmp_path, without_noise)
    found = [cleaner.clean(SPLIT.sky(0.0, seed)) for seed in range(1, 25)]
    r = np.array([each.likeliest.r for each in found])
    assert abs(r.mean()) < (0.4 + 2 / np.sqrt(r.size)) * r.std()
    # An even mean of these splits would have 1.37 times the noise power.
    noise = [
        np.mean([each.separation.noise[1, 4:] for each in skies]) for skies in (found, cleaned)
    ]
    assert noise[0] == pytest.approx(noise[1], rel=0.12)
    assert np.mean([each.separation.gains for each in found], 0) == pytest.approx(1, abs=0.015)
    with pytest.raises(hpcleak.InputError, match="splits of channel 40 are equal"):
        cleaner.clean(SPLIT.sky(0.0, 1)[:, [0, 0]])


def test_five_channels_fit_their_noise_and_name_the_check_that_they_lack(tmp_path):
    five = Experiment(bands=BANDS[:1] + BANDS[2:])
    cleaner = cleaner_of(five, tmp_path)
    right, loud = ([cleaner.clean(five.sky(0.0, k, noise=n)) for k in range(8)] for n in (1, 1.1))
    assert abs(shifts(loud, right).mean()) < 0.3
    assert "Not checked: the null test" in loud[0].verdict.text


def test_sources_under_holes_in_finer_maps_do_not_move_r(tmp_path, cleaned):
    fine, rng = Experiment(nside=128), np.random.default_rng(3)
    values = fine.write(tmp_path, maps := fine.sky(0.0, 1)) | {"ilc": {"nside": 32}}
    mask, sources = 1.0 * (np.abs(fine.latitude) > 20), np.zeros(maps.shape[-1])
    for pixel in rng.choice(mask.size, 60):
        mask[hp.query_disc(128, hp.pix2vec(128, pixel), np.radians(1.2))] = 0
        sources[hp.query_disc(128, hp.pix2vec(128, pixel), np.radians(1.0))] = 100
    hp.write_map(tmp_path / "mask.fits", mask, coord="G", overwrite=True)
    polarized(hpcleak.load_config(write_config(tmp_path, values)))
    cleaner = hpcleak.Cleaner(tmp_path / "run")
    found = cleaner.clean(maps + sources)
    assert found.likeliest == cleaner.clean(maps).likeliest
    assert abs(found.likeliest.r) < 3 * sigma(found) < 3.6 * np.median([*map(sigma, cleaned)])
    assert cleaner.inputs.experiment.mask.mean() > 0.6


def test_a_stated_filter_leaves_r_unbiased(tmp_path, cleaned):
    values, order = (
        PLAIN.write(tmp_path, filtered(PLAIN.sky(0.0, 0))),
        hp.nest2ring(32, range(12288)),
    )
    nested = scan_filter()[order][:, order]
    sparse.save_npz(tmp_path / "matrix.npz", sparse.block_diag([nested] * 2, "csr", np.float32))
    for channel in values["channels"]:
        channel["observation_matrix"] = "matrix.npz"
    polarized(hpcleak.load_config(write_config(tmp_path, values)))
    cleaner = hpcleak.Cleaner(tmp_path / "run")
    found = [cleaner.clean(filtered(PLAIN.sky(0.0, seed))) for seed in range(1, 17)]
    errors = [np.mean([*map(sigma, skies)]) for skies in (found, cleaned)]
    assert abs(np.mean([each.likeliest.r for each in found])) < (0.4 + 2 / 16**0.5) * errors[0]
    assert errors[0] < 2 * errors[1]


def test_a_filter_or_a_taper_in_any_one_channel_is_named(cleaner):
    taper = np.clip((np.abs(PLAIN.latitude) - 19) / 8, 0.01, 1)
    for cause, spoil in {"map-maker's filter": filtered, "by a taper": lambda m: m * taper}.items():
        maps = PLAIN.sky(0.0, 1)
        maps[2] = spoil(maps)[2]
        with pytest.raises(hpcleak.InputError, match=f"channel 100: .*{cause}"):
            cleaner.clean(maps)


def scalar_smoothing_error(seed, fwhm_arcmin):
    alm = PLAIN.cmb_alm(0.0, seed)
    beam, sharp = hp.gauss_beam(np.radians(fwhm_arcmin / 60), PLAIN.lmax), PLAIN.seen(alm, 0)
    change = [hp.alm2map(hp.almxfl(hp.map2alm(each), beam - 1), 32) for each in sharp]
    return sharp + change - PLAIN.seen(alm, fwhm_arcmin)


def test_q_and_u_that_were_smoothed_as_scalars_are_named(cleaner):
    """By the widest of these channels' beams, which moves r by under one σ."""
    with pytest.raises(hpcleak.InputError, match="as two scalar maps"):
        cleaner.clean(PLAIN.sky(0.0, 1) + scalar_smoothing_error(1, BANDS[0][1]))


def dust_with(index):
    """As the channels see it. Q and U may each have an index of their own."""
    dust = built_in_foregrounds(32, polarized=True)[0]
    q, u = (replace(dust, sed=Sed(each, 19.6)) for each in np.broadcast_to(index, (2, 12288)))
    seen = [
        PLAIN.seen(hp.map2alm([0 * PLAIN.hits, q.at(ghz)[0], u.at(ghz)[1]], iter=1)[1:], fwhm)
        for ghz, fwhm, _ in BANDS
    ]
    return np.array(seen)[:, None]


def rough_index(seed):
    ell = hp.Alm.getlm(95)[0]
    alm = np.random.default_rng(seed).standard_normal((ell.size, 2)) @ [1, 1j] * (ell + 1.0) ** -1.3
    field = hp.alm2map(alm * (ell > 1), 32)
    return 1.54 + 0.1 * field / field.std()


def rough_skies(index_of, count):
    return [PLAIN.sky(0.0, k, foregrounds=0) + dust_with(index_of(k)) for k in range(count)]


def with_and_without_template(cleaner, skies):
    sums = [cleaner.cleaning.cross_sums(cleaner.at_one_resolution(each)) for each in skies]
    blind = replace(cleaner.cleaning, takes_template=False)
    return ([*map(way.clean, sums)] for way in (cleaner.cleaning, blind))


def test_the_index_field_tightens_r_and_cleans_the_map(cleaner):
    found, blind = with_and_without_template(cleaner, skies := rough_skies(rough_index, 12))
    noise = [np.mean([each.separation.noise[1] for each in way]) for way in (found, blind)]
    assert noise[0] < 0.8 * noise[1]
    assert np.mean([*map(sigma, found)]) < np.mean([*map(sigma, blind)])
    assert abs(shifts(found, blind).mean()) < 0.4
    maps = first_maps(cleaner.at_one_resolution(skies[0]))
    truth = PLAIN.seen(PLAIN.cmb_alm(0.0, 0), cleaner.inputs.experiment.resolution.fwhm_arcmin)
    left = [np.nanstd(cleaned_map(way[0], maps) - truth) for way in (found, blind)]
    assert left[0] < 0.95 * left[1]


def test_dust_that_no_index_field_explains_gives_the_r_of_blind_weights(cleaner):
    """Q and U have indices of their own, as where several clouds lie along a line of sight."""
    skies = rough_skies(lambda k: [rough_index(k), rough_index(100 + k)], 12)
    found, blind = with_and_without_template(cleaner, skies)
    assert abs(shifts(found, blind).mean()) < 0.4
    assert not any(each.posterior.is_detection for each in found)


def test_the_template_holds_no_cmb(cleaner):
    (maps,) = rough_skies(rough_index, 1)
    tensors = PLAIN.sky(0.3, 0, foregrounds=0) - PLAIN.sky(0.0, 0, foregrounds=0)
    first, second = (cleaner.clean(each).template.maps for each in (maps, maps + tensors))
    assert abs(np.corrcoef((second - first).ravel(), tensors[3].ravel())[0, 1]) < 0.05


def test_a_depth_that_the_config_leaves_out_does_not_move_r(cleaner, cleaned):
    uneven = np.sqrt(0.6 + 1.4 * np.sin(np.radians(PLAIN.latitude)) ** 4)
    skies = [(PLAIN.sky(0.0, k), PLAIN.sky(0.0, k, noise=0.0)) for k in range(1, 13)]
    found = [cleaner.clean(signal + uneven * (maps - signal)) for maps, signal in skies]
    assert abs(shifts(found, cleaned).mean()) < 0.25


def test_the_index_maps_follow_an_index_that_changes_with_latitude(cleaner):
    index = 1.54 + 0.1 * np.sign(PLAIN.latitude)
    maps = PLAIN.sky(0.0, 1, foregrounds=0) + 10 * dust_with(index)
    separation = cleaner.clean(maps, force=True).first
    index, error = index_maps(separation, first_maps(cleaner.at_one_resolution(maps)))[0]
    truth = 1.54 + 0.1 * np.sign(hp.pix2ang(4, np.arange(192), lonlat=True)[1])
    assert np.isfinite(index).sum() > 100
    assert np.nanmedian(np.abs(index - truth)) < 0.03
    assert np.nanmedian(error) < 0.03


def test_leaving_bands_out_widens_the_interval(cleaned):
    rows = cleaned[0].spectra.by_range()
    assert rows[0].tolist() == [2, 48, *astuple(cleaned[0].likeliest)]
    widths = rows[:, 4] - rows[:, 3]
    assert widths[rows[:, 0].argmax()] > widths[0]
