"""Pieces of the messages that every package writes."""


def printable(text: str) -> str:
    """Text from a log, a file or another party must not steer a terminal, or forge a line."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def how_it_ended(status: int) -> str:
    """Describe a process's end from the status that `subprocess` gives."""
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
