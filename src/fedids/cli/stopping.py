"""Stopping a long-running command cleanly on Ctrl-C or SIGTERM."""

import logging
import signal
import threading


def until_stopped() -> threading.Event:
    """Log to standard error from now on, and return an event that Ctrl-C or SIGTERM sets."""
    logging.basicConfig(format="fedids: %(message)s")
    logging.getLogger("fedids").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # It is set from another thread, because the interrupted one may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
