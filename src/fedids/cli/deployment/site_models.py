"""The commands `fedids model list`, `promote` and `rollback`, which manage a site's models."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.core.authors import local_user

if TYPE_CHECKING:
    from fedids.deployment.models.store import ModelStore

SiteFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A site's folder.")]


def _store(folder: Path) -> "ModelStore":
    from fedids.deployment.folders import require_role
    from fedids.deployment.models.store import ModelStore

    if not (folder / "models/store.json").exists():  # a demo's site has models and no site.toml
        require_role(folder, "site")
    return ModelStore(folder)


def list_models(
    folder: SiteFolder = Path(),
    as_json: Annotated[bool, typer.Option("--json", help="Print them as JSON.")] = False,
) -> None:
    """List a site's models, each beside the one that was active when it arrived."""
    from fedids.reports.terminal.deployment import describe_models

    entries = _store(folder).entries()
    print(
        json.dumps([e.model_dump(mode="json") for e in entries], indent=2)
        if as_json
        else describe_models(entries)
    )


def promote(
    folder: SiteFolder = Path(),
    number: Annotated[
        int | None, typer.Argument(metavar="[NUMBER]", help="Unless given, the newest.")
    ] = None,
) -> None:
    """Make a model the one that the site detects with. A damaged ledger or proof prevents it."""
    from fedids.deployment.models.provenance import promote_checked

    store = _store(folder)
    entry = promote_checked(folder, number, local_user())
    print(f"Model {entry.number} is active, as {store.active_path}.", *entry.comparison.caveats)


def rollback(folder: SiteFolder = Path()) -> None:
    """Go back to the model that was active before."""
    store = _store(folder)
    print(f"Model {store.rollback(local_user()).number} is active again, as {store.active_path}.")
