"""The command line. Each module imports its work inside the command, so that `--help` stays quick."""
