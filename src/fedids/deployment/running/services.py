"""Working out which processes an organisation's folder needs, and their command lines."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fedids.deployment.folders import (
    ACTIVE_FILE,
    COORDINATOR,
    federation_settings,
    parties_in,
    party_settings,
    role_of,
)
from fedids.deployment.joining.enrolment import has_joined
from fedids.deployment.settings import Console, SiteSettings
from fedids.detection.store.schema import STATE_FOLDER
from fedids.listening.ports import is_url

CONSOLE_ADDRESS_FILE = "console.url"


@dataclass(frozen=True)
class Service:
    """A process to run in `folder`, as `fedids` followed by `words`.

    If it prints a secret, that goes to the file `secret_output` and not into a log.
    """

    name: str
    folder: Path
    words: tuple[str, ...]
    secret_output: Path | None = None


def services_of(folder: Path) -> list[Service]:
    return [service for party in parties_in(folder.resolve()) for service in _services_of_party(party)]


def _services_of_party(folder: Path) -> Iterator[Service]:
    role, usually_shown = role_of(folder), True
    if role == COORDINATOR:
        yield Service(COORDINATOR, folder, (COORDINATOR, str(folder)))
        console = federation_settings(folder).console
    else:
        settings = party_settings(folder)
        console, usually_shown = settings.console, isinstance(settings, SiteSettings)
        if has_joined(folder):  # its operator has compared the fingerprint
            yield Service(f"{role} {folder.name}", folder, (str(role), str(folder)))
        if isinstance(settings, SiteSettings) and settings.detector.enabled:
            yield _detector(folder, settings)
    if usually_shown if console.enabled is None else console.enabled:
        yield _console(folder, console)


def _detector(folder: Path, site: SiteSettings) -> Service:
    """Describe a site's detector.

    The first promotion of a model changes its command line, which restarts it. It loads later models itself.
    """
    data, detector = site.data, site.detector
    words = [
        "detect",
        "--follow",
        f"--state={STATE_FOLDER}",
        f"--to={detector.to}",
        f"--timezone={data.timezone}",
    ]
    words += [f"--home={network}" for network in data.home]
    words += [f"--exporter={exporter}" for exporter in detector.exporters]
    words += [f"--mapping={data.mapping}"] if data.mapping else []
    words += [f"--settings={Path(detector.settings).expanduser()}"] if detector.settings else []
    words += [] if data.day_first is None else ["--day-first" if data.day_first else "--month-first"]
    model = [ACTIVE_FILE] if (folder / ACTIVE_FILE).exists() else []
    logs = [path if is_url(path) else str(Path(path).expanduser()) for path in detector.paths or data.paths]
    return Service(f"detector {folder.name}", folder, (*words, *detector.options, "--", *model, *logs))


def _console(folder: Path, console: Console) -> Service:
    words = (
        "console",
        str(folder),
        f"--port={console.port}",
        *([f"--url={console.url}"] if console.url else []),
    )
    return Service(f"console {folder.name}", folder, words, folder / CONSOLE_ADDRESS_FILE)
