"""FLARE's own files. They are written anew at every start, so there is nothing in them to edit or keep."""

import json
import re
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedids.core.storage import write_file

SERVER_IDENTITY = "coordinator"
HEARTBEAT_SECONDS = 2

_PROJECT = "fedids"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"([A-Za-z0-9._-]+):([0-9]{1,5})", text)
        if not match or not 0 < int(match[2]) < 2**16:
            raise ValueError("write a host name or IPv4 address and a port, as in ops.example.net:8002")
        return cls(match[1], int(match[2]))

    @property
    def is_loopback(self) -> bool:
        return bool(re.fullmatch(r"(?i)localhost\.?|127(\.[0-9]+){3}", self.host))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Credentials:
    """A party's PEM files. A certificate's common name is the party's name. FLARE requires RSA keys."""

    root: Path
    certificate: Path
    key: Path


def write_server(folder: Path, address: Address, credentials: Credentials, component: type) -> Namespace:
    server = {
        "name": _PROJECT,
        "service": {"target": str(address), "scheme": "http"},
        "max_num_clients": 10_000,
        **_tls(credentials),
    }
    _write(folder, "fed_server.json", {"servers": [server]}, component)
    return Namespace(workspace=str(folder), fed_server="fed_server.json", set=_variables())


def write_client(
    folder: Path, address: Address, credentials: Credentials, name: str, component: type
) -> Namespace:
    server = {
        "name": _PROJECT,
        "service": {"target": str(address), "scheme": "http"},
        "identity": SERVER_IDENTITY,
    }
    client = {
        "fqsn": name,
        "is_leaf": True,
        "maint_msg_timeout": 10,
        "client_register_interval": 1,
        "engine_create_timeout": 600,
        # Left unset, FLARE sends the server a digest of this whole configuration.
        "site_config": {"application": _PROJECT},
        **_tls(credentials),
    }
    _write(folder, "fed_client.json", {"servers": [server], "client": client}, component)
    variables = [*_variables(), f"uid={name}", f"heart_beat_interval={HEARTBEAT_SECONDS}"]
    return Namespace(workspace=str(folder), fed_client="fed_client.json", set=variables, local_rank=0)


def _variables() -> list[str]:
    return ["secure_train=true", f"org={_PROJECT}", "config_folder="]


def _tls(credentials: Credentials) -> dict[str, str]:
    return {
        "connection_security": "mtls",
        "ssl_root_cert": str(credentials.root),
        "ssl_cert": str(credentials.certificate),
        "ssl_private_key": str(credentials.key),
    }


def _write(folder: Path, startup_name: str, startup: dict[str, Any], component: type) -> None:
    log = {
        "class": "logging.handlers.RotatingFileHandler",
        "formatter": "plain",
        "filename": "flare.log",
        "maxBytes": 2**22,
        "backupCount": 2,
    }
    files = {
        f"startup/{startup_name}": {"format_version": 2, **startup},
        # The only component: there is no job store, scheduler, launcher or log streamer.
        "local/resources.json": {
            "format_version": 2,
            "class_allow_list": [],
            "allow_log_streaming": False,
            "components": [{"id": _PROJECT, "path": f"{component.__module__}.{component.__name__}"}],
        },
        "local/authorization.json": {"format_version": "1.0", "permissions": {"project_admin": "none"}},
        "local/log_config.json": {
            "version": 1,
            "disable_existing_loggers": False,
            "formatters": {"plain": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
            "handlers": {"file": log},
            "loggers": {"root": {"level": "WARNING", "handlers": ["file"]}},
        },
    }
    for name, content in files.items():
        write_file(folder / name, json.dumps(content, indent=2).encode())
