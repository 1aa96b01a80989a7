"""The `spmdplan` command: arguments in, exit code out."""

import json
import os
import shlex
import sys
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any

import typer

import spmdplan
from spmdplan.errors import DoesNotFitError, InputError, SpmdplanError
from spmdplan.report.plan import misfit_text
from spmdplan.report.units import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, typer.Option("--config", metavar="FILE", help="The TOML config.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="TABLE.KEY=VALUE", help="Set a key. May be repeated.")
]
Removals = Annotated[
    list[str] | None, typer.Option("--unset", metavar="TABLE.KEY", help="Remove a key. May be repeated.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"spmdplan {version('spmdplan')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Plan how a model is sharded, check that the layout changes no mathematics, and train."""


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="The file to write; .toml is added if it is missing.")] = "llama",
) -> None:
    """Write a commented example config."""
    path = Path(name if name.endswith(".toml") else f"{name}.toml")
    try:
        with path.open("xb") as file:
            file.write(files("spmdplan").joinpath("example.toml").read_bytes())
    except FileExistsError:
        raise InputError(f"{path} already exists; give another name") from None
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    print(printable(f"Wrote {path}. Next: spmdplan train --config {shlex.quote(str(path))}"))


@app.command()
def plan(
    config: ConfigFile,
    settings: Settings = None,
    removals: Removals = None,
    as_json: AsJson = False,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The run's budget, such as 15T or 3e11.")] = None,
    compare: Annotated[str, typer.Option(metavar="N,N", help="Other device counts to set side by side.")] = "",
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the plan for `train --plan`.")] = None,
) -> None:
    """Rank layouts for any cluster, with no hardware."""
    result = spmdplan.plan(config, _overrides(settings, removals), tokens=tokens, compare=compare)  # type: ignore[arg-type]
    if save and result.fits:
        result.save(save)
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    if not result.fits:
        raise DoesNotFitError(misfit_text(result.to_dict()))


@app.command()
def train(
    config: ConfigFile,
    settings: Settings = None,
    removals: Removals = None,
    fresh: Annotated[
        bool,
        typer.Option("--fresh", help="Start from step 1, and move an earlier run aside. This is the default."),
    ] = False,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Run a plan from `plan --save`.")] = None,
) -> None:
    """Plan, print the plan, and train."""
    spmdplan.train(config, _overrides(settings, removals), plan=plan)


@app.command()
def verify(config: ConfigFile, settings: Settings = None, removals: Removals = None, as_json: AsJson = False) -> None:
    """Compare every gradient under the planned layout with one device's."""
    _report(spmdplan.verify(config, _overrides(settings, removals)), as_json)


@app.command()
def audit(config: ConfigFile, settings: Settings = None, removals: Removals = None, as_json: AsJson = False) -> None:
    """Compile the step for the cluster, with no hardware, and compare it with the plan."""
    _report(spmdplan.audit(config, _overrides(settings, removals)), as_json)


@app.command()
def calibrate(
    dest: Annotated[Path, typer.Argument(help="The hardware file to write.")],
    devices: Annotated[int | None, typer.Option(help="How many to measure: all, or 8 simulated on a CPU.")] = None,
) -> None:
    """Measure the attached devices, and write a hardware file."""
    path = spmdplan.calibrate(dest, devices)
    print(printable(f"{path.read_text(encoding='utf-8')}\nWrote {path}. To plan with it, name it as cluster.device."))


def _report(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
    raise typer.Exit(0 if result.ok else 1)


def _overrides(settings: list[str] | None, removals: list[str] | None) -> dict[str, Any]:
    from spmdplan.config.load import parse_setting  # it imports JAX, which --help does not need

    return dict.fromkeys(removals or ()) | dict(map(parse_setting, settings or ()))


def main() -> None:
    sys.path.append(os.getcwd())  # so that `model.family` can name a module beside the user
    try:
        app(prog_name="spmdplan")
    except SpmdplanError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(error.exit_code)
