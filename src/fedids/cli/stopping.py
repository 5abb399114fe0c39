"""What the commands share that run until they are stopped."""

import logging
import signal
import threading


def until_stopped() -> threading.Event:
    """Log to standard error from now on. The event is set by Ctrl-C or SIGTERM."""
    logging.basicConfig(format="fedids: %(message)s")
    logging.getLogger("fedids").setLevel(logging.INFO)
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # From another thread, because the interrupted one may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    return stop
