"""A run keeps the preset depths that it was begun with, so that its parts agree."""

import logging
import math
from contextlib import suppress
from typing import Any

import yaml

from hpcleak.config.base import MAX_CONFIG_BYTES
from hpcleak.config.channels import Channel, ChannelsConfig, expanded_channel
from hpcleak.config.run import RunConfig
from hpcleak.errors import InputError
from hpcleak.text import read_text

log = logging.getLogger(__name__)


def with_presets_as_begun[C: RunConfig](config: C, typed_channels: Any) -> C:
    """Runs of format 1 have WMAP's depths over √2, and SO's at the mean of the hit map.

    `typed_channels` is the config file's own entry, whose keys always hold.
    """
    if not isinstance(config, ChannelsConfig):
        return config
    entries = [typed_channels] if isinstance(typed_channels, str) else typed_channels or []
    typed = [entry for entry in entries for _ in expanded_channel(entry, polarized=False)]
    stored = _stored_channels(config)
    if not len(stored) == len(typed) == len(config.channels):
        return config
    channels = [
        channel.model_copy(update=_as_begun(channel, own if isinstance(own, dict) else {}, then))
        for channel, own, then in zip(config.channels, typed, stored, strict=True)
    ]
    if channels == config.channels:
        return config
    log.warning(
        "%s was begun with preset depths that give too little noise, and keeps them: "
        "its errors are too small. Choose another output folder for the right ones.",
        config.output,
    )
    return config.model_copy(update={"channels": channels})


def _stored_channels(config: RunConfig) -> list[dict[str, Any]]:
    path = config.output / "resolved.yaml"
    if any(config.output.glob("*.h5")):
        with suppress(InputError, yaml.YAMLError, TypeError, LookupError, ValueError):
            record = yaml.safe_load(read_text(path, MAX_CONFIG_BYTES))
            return [dict(channel) for channel in record["channels"]]
    return []


def _as_begun(channel: Channel, typed: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    depth, then = channel.noise_uk_arcmin, stored.get("noise_uk_arcmin")
    is_presets = not {"noise_uk_arcmin", "depth_at"} & typed.keys()
    if not (
        is_presets and depth and isinstance(then, float) and stored.get("preset") == channel.preset
    ):
        return {}
    if str(channel.preset).startswith("wmap") and math.isclose(then * math.sqrt(2), depth):
        return {"noise_uk_arcmin": then}
    if then == depth and stored.get("hits_file") and not stored.get("depth_at"):
        return {"depth_at": None}
    return {}
