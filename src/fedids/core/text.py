"""Small pieces of wording that the messages of every package share."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Replace control characters, so that text from outside cannot steer a terminal or forge a line."""
    return "".join(character if character.isprintable() else "\ufffd" for character in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], most: int = 3) -> str:
    """Join items as a sentence does: "a, b and c", or past `most` of them, "a, b, c and 2 more"."""
    if len(items) > most:
        return f"{', '.join(items[:most])} and {len(items) - most:,} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def how_it_ended(status: int) -> str:
    """Describe a process's end from the status that `subprocess` gives."""
    return f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
