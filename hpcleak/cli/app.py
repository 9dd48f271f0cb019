"""The Typer application, and the arguments that its commands share."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcleak import __version__
from hpcleak.errors import InputError

if TYPE_CHECKING:
    from hpcleak.config.run import RunConfig
    from hpcleak.parallel.world import World


app = typer.Typer(
    help="Leakage-free CMB polarization spectra and a Gibbs ILC, for Slurm clusters.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML config.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run's output folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a key.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace results that other settings made.")
]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"hpcleak {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def join_ranks() -> "World":
    """The launcher's ranks, of which only the first logs."""
    from hpcleak.parallel.work import listen_for_stop
    from hpcleak.parallel.world import launched_world

    listen_for_stop()
    world = launched_world()
    listen_for_stop()  # again, as some MPIs take SIGUSR1 for themselves when they start
    if not world.is_root:
        logging.getLogger("hpcleak").setLevel(logging.ERROR)
    return world


def start_job[C: "RunConfig"](
    path: Path, overrides: list[str] | None, schema: type[C]
) -> tuple[C, "World"]:
    """Join the launcher's ranks, and read a config that must describe the job `schema`."""
    world = join_ranks()
    from hpcleak.config.load import load_config

    config = world.on_root(lambda: load_config(path, overrides or ()))
    if not isinstance(config, schema):
        raise InputError(
            f"{path} describes another job: `ilc` and `validate` take a config with `channels`, "
            "and `simulate`, `train` and `evaluate` one without. `stokes: QU` is for `run` alone"
        )
    return config, world
