"""`fedids users`."""

import typer

app = typer.Typer(help="Manage who may sign in to the console.", no_args_is_help=True, rich_markup_mode=None)
