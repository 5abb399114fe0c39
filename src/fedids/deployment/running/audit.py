"""A site's record of every message that left it. A line is on disk before its message is sent."""

import json
import os
import threading
from datetime import UTC, datetime
from pathlib import Path

from fedids.core.records import digest
from fedids.federation.messages import Message

FORMAT_VERSION = 1
AUDIT_FILE = "audit.jsonl"


class AuditLog:
    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / AUDIT_FILE, threading.Lock()

    def record(self, content: bytes) -> None:
        signed = Message.from_bytes(content).signed
        line = {
            "version": FORMAT_VERSION,
            "time": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "kind": signed.kind,
            "round": signed.round,
            "bytes": len(content),
            "sha256": digest(content),
        }
        with self._lock, self._path.open("a+b") as log:
            # A full disk can leave half a line, which must not swallow this one.
            torn = log.tell() and os.pread(log.fileno(), 1, log.tell() - 1) != b"\n"
            if torn:
                log.write(b"\n")
            log.write(json.dumps(line).encode() + b"\n")
            log.flush()
            os.fsync(log.fileno())
