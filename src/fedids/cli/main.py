"""The table of commands, and the one place where errors become messages and exit statuses."""

import sys
from typing import Annotated, NoReturn

import typer
import typer.core

from fedids.cli.deployment import console, federation, ledger, services, upkeep, users
from fedids.cli.detection import (
    assets,
    detect,
    incidents,
    intelligence,
    recover,
    response,
    settings,
    suppress,
    traffic,
)
from fedids.cli.training import convert, data, demo, inspect, model, reproduce, score, simulate
from fedids.core.errors import FedidsError
from fedids.core.release import VERSION
from fedids.core.text import printable

# Help is plain text. Typer 0.20, the newest that Flower allows, still escapes it for Rich: "\[required]".
typer.core.HAS_RICH = False

app = typer.Typer(
    help="Federated network intrusion detection: train one detector together, without pooling traffic.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

app.command()(demo.demo)
app.command()(inspect.inspect)
app.command()(convert.convert)
app.command()(simulate.simulate)
app.command()(simulate.compare)
app.command()(reproduce.reproduce)
app.command()(score.score)
app.command()(score.evaluate)
app.command()(detect.calibrate)
app.command()(detect.detect)
app.command()(settings.settings)
app.command()(recover.recover)
app.command()(console.console)
app.add_typer(federation.app, name="federation")
app.command()(services.up)
app.command()(services.coordinator)
app.command()(services.keeper)
app.command()(services.site)
app.command()(upkeep.doctor)
app.command()(upkeep.backup)
app.command()(upkeep.restore)
app.add_typer(ledger.app, name="ledger")
app.add_typer(model.app, name="model")
app.add_typer(incidents.app, name="incidents")
app.command()(traffic.traffic)
app.add_typer(intelligence.indicators, name="indicators")
app.command()(intelligence.campaigns)
app.command()(intelligence.gain)
app.add_typer(assets.app, name="assets")
app.add_typer(suppress.app, name="suppress")
app.add_typer(response.app, name="response")
app.add_typer(users.app, name="users")
app.add_typer(data.app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        print("fedids", VERSION)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="fedids")
    except FedidsError as error:
        _refuse(str(error))
    except ModuleNotFoundError as error:
        if not _is_sensor():
            raise
        _refuse(
            f"fedids-sensor only detects, and this needs all of fedids ({error.name} is not installed). "
            "In the fedids checkout, run: pip uninstall fedids-sensor && pip install ."
        )
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        _refuse(f"{subject}{error.strerror or error}")


def _is_sensor() -> bool:
    from importlib.metadata import distributions

    return any(True for _ in distributions(name="fedids-sensor"))


def _refuse(message: str) -> NoReturn:
    """Print an error and exit.

    Control characters are replaced, since messages quote files and other parties.
    """
    print("fedids:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(2)
