"""Limits on the size of input.

They are far above any real log, and refuse a wrong or hostile file quickly.
"""

from fedids.core.errors import FedidsError

LONGEST_LINE = 1 << 20
LONG_LINE = f"line longer than the limit of {LONGEST_LINE >> 20} MiB"
MOST_COLUMNS = 2_000
DEEPEST_NESTING = 30
DEEPEST_WRAPPERS = 3
LARGEST_LABEL_FILE = 1 << 20
LARGEST_EXPANSION = 500
EXPANSION_CHECKED_FROM = 8 << 20


def check_columns(count: int) -> None:
    if count > MOST_COLUMNS:
        raise FedidsError(f"the table has {count:,} columns, and the limit is {MOST_COLUMNS:,}.")


def around_long_lines(chunk: bytes) -> list[bytes]:
    """Split the chunk at each line that is longer than the limit, and leave those lines out."""
    runs, begin, start = [], 0, 0
    while len(chunk) - start > LONGEST_LINE:
        if (end := chunk.rfind(b"\n", start, start + LONGEST_LINE + 1)) >= 0:
            start = end + 1
        else:
            runs.append(chunk[begin:start])
            begin = start = chunk.find(b"\n", start) + 1 or len(chunk)
    return [*runs, chunk[begin:]]


def check_expansion(decompressed: int, compressed: int) -> None:
    if decompressed > max(EXPANSION_CHECKED_FROM, LARGEST_EXPANSION * compressed):
        raise FedidsError(
            f"it expands to more than the limit of {LARGEST_EXPANSION} times its size. "
            "If it really is a flow log, decompress it first."
        )
