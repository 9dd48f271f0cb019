"""From LiteBIRD's frequency maps to r, beside BROOM with NaMaster on the same challenge skies.

    python -m benchmarks.polarized runs/challenge

It needs cmbroom and pymaster. Each method gets Q/U maps with their own beams, and is timed from
there to r. What is done once for all skies is left out: hpcleak's calibration, which is a run on
the first sky's files, and the peer's coupling matrix. A rerun goes on.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.broom_peer import Peer
from benchmarks.challenge_rows import challenge, finished_run, remembered


def scores(sky, cleaner, peer, seed):
    """The peer also gets a simulation of the noise and one of the CMB, for its template."""
    maps, channels = sky.sky(0.0, seed), range(len(sky.channels))
    noise = np.array([sky.noise(i, seed + 10**6, 0) for i in channels])
    cmb_alm = sky.cmb_alm(0.0, seed + 10**6)
    cmb = np.array([sky.through_beam(cmb_alm, i) for i in channels])
    start = time.process_time()
    r = cleaner.clean(maps).likeliest.r
    middle = time.process_time()
    found = {name: dl.tolist() for name, dl in peer.bandpowers(maps[:, 0], noise, cmb).items()}
    return found | {"r": r, "seconds": [middle - start, time.process_time() - middle]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--skies", type=int, default=30)
    options = parser.parse_args()
    sky = challenge("litebird")
    cleaner = finished_run(sky, options.folder / "litebird")
    cleaner.clean(sky.sky(0.0, 0))  # loads the kernels
    experiment, found = cleaner.inputs.experiment, []
    with tempfile.TemporaryDirectory() as scratch:
        peer = Peer(cleaner.config, experiment.mask, experiment.bands.edges, Path(scratch))
        for index in range(options.skies):
            path = options.folder / f"broom-{index}.json"
            found.append(remembered(path, scores, sky, cleaner, peer, 1000 + index))

    def column(name):
        return np.array([each[name] for each in found])

    fixed = column("noise").mean(0), cleaner.inputs.prior.bb_templates, experiment.bands.stop
    residuals = column("template") - column("template_noise").mean(0)
    methods = {"hpcleak": column("r")}
    for label, amplitudes in (("left out", [0]), ("taken out", [1]), ("fitted", np.r_[0:5:0.1])):
        pairs = zip(column("total"), residuals, strict=True)
        r = [peer.likeliest_r(dl, np.outer(amplitudes, each), *fixed) for dl, each in pairs]
        methods[f"BROOM, template {label}"] = np.array(r)
    print(f"{options.skies} skies at r = 0; errors on r × 1000")
    for name, r in methods.items():
        bias = f"{1e3 * r.mean():+.2f} ± {1e3 * r.std(ddof=1) / np.sqrt(r.size):.2f}"
        print(f"{name:28} total error {1e3 * np.sqrt(np.mean(r**2)):.2f}, bias {bias}")
    print(
        "CPU seconds a sky: hpcleak {:.2f}, BROOM {:.2f}".format(*np.median(column("seconds"), 0))
    )


if __name__ == "__main__":
    main()
