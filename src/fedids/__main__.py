"""Runs the command line, as `python -m fedids`."""

from fedids.cli.main import main

main()
