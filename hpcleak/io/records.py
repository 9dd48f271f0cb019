"""The stored form of the classes that hold a run's filter and calibration.

`FORMAT` is the file format. Rename an attribute there, but never a dataset; a dataset that a
later release adds must be optional.
"""

from typing import Any, NamedTuple

import h5py
import numpy as np

from hpcleak.io.hdf5 import write_quantities
from hpcleak.sky.bins import Bins
from hpcleak.spectra.analysis import Analysis
from hpcleak.spectra.band_model import BandModel
from hpcleak.spectra.filter import Filter
from hpcleak.spectra.screening import Screen

_CL, _DL = "uK^2 sr", "uK^2"


class Dataset(NamedTuple):
    """`holds` is a unit, or the class of a group. The attribute has the same name by default."""

    name: str
    holds: str | type = "1"
    attribute: str = ""
    optional: bool = False


FORMAT: dict[type, tuple[Dataset, ...]] = {
    Analysis: (
        *map(Dataset, ("input_mask", "averaged_pixels", "is_filtered", "beam", "transfer")),
        *(
            Dataset(name, _CL)
            for name in ("white_cl", "noise_cl", "fiducial_cl", "bb_templates_cl")
        ),
        Dataset("filter", Filter),
    ),
    Filter: (
        *map(Dataset, ("weights", "signal_to_noise", "large_scale_inverse", "steps")),
        *(Dataset(name, optional=True) for name in ("dense_share", "b_share", "step_weights")),
    ),
    BandModel: (
        *map(Dataset, ("weights", "response", "eb_response", "relative_covariance")),
        Dataset("noise", _DL),
        Dataset("aliased", _DL),
        Dataset("eb_noise", _DL, optional=True),
        Dataset("eb_leak", optional=True),
        Dataset("is_emptied", optional=True),
        Dataset("bands", Bins),
    ),
    Bins: (
        Dataset("edges"),
        Dataset("reported", attribute="stop"),
        Dataset("first_reported", attribute="start", optional=True),
    ),
    Screen: (
        *map(Dataset, ("centre", "whitening", "limit")),
        Dataset("typical_dl", _DL),
        Dataset("noise_dl", _DL),
    ),
}


def write_record(group: h5py.Group, record: Any) -> None:
    for name, holds, attribute, _ in FORMAT[type(record)]:
        if (value := getattr(record, attribute or name)) is None:
            continue
        if isinstance(holds, type):
            write_record(group.create_group(name), value)
        else:
            write_quantities(group, {name: (np.asarray(value), holds)})


def read_record[T](group: h5py.Group, kind: type[T]) -> T:
    def read(name: str, holds: str | type) -> Any:
        if isinstance(holds, type):
            return read_record(group[name], holds)
        return group[name][()] if group[name].shape else group[name][()].item()

    stored = (each for each in FORMAT[kind] if each.name in group or not each.optional)
    return kind(**{each.attribute or each.name: read(*each[:2]) for each in stored})
