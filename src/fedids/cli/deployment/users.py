"""The commands of `fedids users`, which manage who may sign in to the console."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedids.cli.state import print_table, say
from fedids.core.authors import local_user
from fedids.core.times import TO_THE_MINUTE

if TYPE_CHECKING:
    from fedids.deployment.users import Users

app = typer.Typer(help="Manage who may sign in to the console.", no_args_is_help=True)

_ROLES = "viewer, analyst or administrator."

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The folder that the console is opened on.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The name to sign in with.")]


@app.command()
def add(
    folder: Folder, name: Name, role: Annotated[str, typer.Option(metavar="NAME", help=_ROLES)] = "analyst"
) -> None:
    """Add a user, and print the password, once."""
    users = _users(folder)
    first = not users.all()
    _show(users.add(name, role, local_user()))
    if first:
        say("From now on everyone signs in to this folder's console by name, and its token opens nothing.")


@app.command("list")
def list_users(folder: Folder) -> None:
    """Show the users and their roles."""
    rows = [
        (
            one.name,
            one.role if one.password_hash else "revoked",
            f"{one.changed:{TO_THE_MINUTE}}",
            one.changed_by,
        )
        for one in _users(folder).all().values()
    ]
    if rows:
        print_table(("name", "role", "changed (UTC)", "by"), rows)
    else:
        say("There are no users, so the console opens with the token that it prints.")


@app.command()
def role(
    folder: Folder, name: Name, role: Annotated[str, typer.Argument(metavar="ROLE", help=_ROLES)]
) -> None:
    """Change a user's role. A running console obeys at once."""
    _users(folder).set_role(name, role, local_user())


@app.command()
def reset(folder: Folder, name: Name) -> None:
    """Print a new password. The old one and its sessions end, and a revoked user is let back in."""
    _show(_users(folder).reset(name, local_user()))


@app.command()
def revoke(folder: Folder, name: Name) -> None:
    """Shut a user out. A running console obeys at once, and the history keeps the name."""
    _users(folder).revoke(name, local_user())


def _users(folder: Path) -> "Users":
    from fedids.console.party import party_in
    from fedids.deployment.users import Users

    return Users(party_in(folder).folder)


def _show(password: str) -> None:
    say("Pass this password on privately. Only its hash is stored, so it cannot be shown again.")
    print(password)
