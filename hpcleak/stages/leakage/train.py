"""`hpcleak train`: train the members that are not done, and gather them into model.h5."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from hpcleak.config.leakage import LeakageConfig
from hpcleak.errors import HpcleakError, InputError
from hpcleak.io import models
from hpcleak.io.claims import claim
from hpcleak.io.files import discard_partials, is_writable
from hpcleak.io.provenance import changed_keys
from hpcleak.io.skies import StoredSkies, open_skies
from hpcleak.learn.ensemble import Ensemble
from hpcleak.learn.networks import network_class
from hpcleak.parallel.groups import split_into_groups
from hpcleak.parallel.work import stop_if_asked
from hpcleak.parallel.world import ALONE, World
from hpcleak.stages.leakage.declared import TRAIN, simulation_settings
from hpcleak.stages.leakage.train_members import train_members
from hpcleak.stages.leakage.train_plan import Plan
from hpcleak.stages.lifecycle import Running, running

log = logging.getLogger(__name__)


def train(
    config: LeakageConfig,
    world: World = ALONE,
    *,
    member: int | None = None,
    overwrite: bool = False,
) -> None:
    """Collective. With `member`, all ranks train that one; the last to finish gathers them all."""
    plan, count = Plan.of(config), config.train.members
    if member is not None and not 0 <= member < count:
        raise InputError(f"member {member} is not among the {count} members, 0 to {count - 1}")
    asked = range(count) if member is None else [member]
    with ExitStack() as held:
        skies = held.enter_context(open_skies_of(config))
        run = held.enter_context(running(TRAIN, config, world, overwrite, claimed=member is None))
        left = _in_turn(config.output, world, lambda: _prepare(plan, skies, asked, run))
        if left:
            _require_tensorflow()
            _in_turn(config.output, world, lambda: _prepare_network(plan, skies))
            size = config.train.ranks_per_member if member is None else world.size
            group = split_into_groups(world, size)
            train_members(plan, skies, left[group.index :: group.count], group)
            stop_if_asked(world)
        gather(plan, skies, world)


def _require_tensorflow() -> None:
    if not all(map(find_spec, ("tensorflow", "keras"))):
        raise HpcleakError(
            "Training needs TensorFlow and Keras: pip install 'hpcleak[cpu]', or 'hpcleak[gpu]'. "
            "The simulations are kept, and a rerun goes on from them."
        )


@contextmanager
def open_skies_of(config: LeakageConfig) -> Iterator[StoredSkies]:
    with open_skies(config.output, config.simulate.realisations) as skies:
        wanted = simulation_settings(config)
        if changed := changed_keys(skies.settings, wanted):
            raise InputError(
                f"the skies in {config.output} have other settings: {changed[0]} was "
                f"{skies.settings.get(changed[0])}, now {wanted.get(changed[0])}. Choose another "
                "output folder, or replace them with hpcleak simulate --overwrite."
            )
        yield skies


def gather(plan: Plan, skies: StoredSkies, world: World = ALONE) -> None:
    """Collective: write model.h5, if it is not there and every member is trained."""
    _in_turn(plan.config.output, world, lambda: _gather(plan, skies))


def _in_turn[T](run: Path, world: World, work: Callable[[], T]) -> T:
    """Do `work` on the root, once no other task of an array is at the files that all share."""

    def wait_and_work() -> T:
        with ExitStack() as held:
            while True:
                try:
                    held.enter_context(claim(run, "train-shared-files", ALONE))
                    break
                except InputError:
                    if not is_writable(run):
                        raise
                    time.sleep(0.5)
            return work()

    return world.on_root(wait_and_work)


def _gather(plan: Plan, skies: StoredSkies) -> None:
    if plan.model_path.exists():
        log.info("train: %s is up to date", plan.model_path)
        return
    paths = [plan.member_path(member) for member in range(plan.config.train.members)]
    if left := sum(not _is_finished(plan, skies, path) for path in paths):
        log.info("train: %d of %d members are still to be trained", left, len(paths))
        return
    members, losses = zip(
        *((c.kept, c.losses) for c in map(models.load_checkpoint, paths)), strict=True
    )
    _prepare_network(plan, skies)
    ensemble = Ensemble(models.load_network(plan.network_path), members)
    if ensemble.network.calibrated:
        ensemble = ensemble.calibrated_on(skies)
    settings = plan.settings(skies.settings) | plan.extent
    discard_partials(plan.model_path)
    models.save_ensemble(plan.config.output, ensemble, np.array(losses), settings)
    log.info("train: wrote %s", plan.model_path)


def _is_finished(plan: Plan, skies: StoredSkies, path: Path) -> bool:
    with suppress(InputError):  # its own array task will refuse it, or replace it
        usable = plan.is_usable(path, "member", skies.settings)
        return usable and models.epochs_done(path) == plan.epochs
    return False


def _prepare(plan: Plan, skies: StoredSkies, asked: Sequence[int], run: Running) -> list[int]:
    """Check what is stored against the plan, and return the members that need work."""
    files = {plan.model_path: "model", plan.network_path: "network"}
    for path, kind in (files | dict.fromkeys(map(plan.member_path, asked), "member")).items():
        try:
            plan.is_usable(path, kind, skies.settings)
        except InputError:
            if not run.overwrite:
                raise
            path.unlink(missing_ok=True)
    run.begin()
    if plan.model_path.exists():
        if plan.extent.items() <= (stored := plan.model_settings()).items():
            return []
        name = "model-{}-skies-{}-members-{}-epochs.h5".format(*map(stored.get, models.EXTENT))
        run.ledger.require_free([plan.model_path.with_name(name)], TRAIN.name)
        plan.model_path.replace(plan.model_path.with_name(name))
        log.info("train: the earlier model is kept as %s", name)
    return [member for member in asked if not _is_finished(plan, skies, plan.member_path(member))]


def _prepare_network(plan: Plan, skies: StoredSkies) -> None:
    if not plan.network_path.exists():
        network = network_class(plan.config.train.network).for_skies(skies)
        discard_partials(plan.network_path)
        models.save_network(plan.network_path, network, plan.settings(skies.settings))
