"""The kinds of value that several parts of a settings file share."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, StringConstraints

from fedids.core.addresses import require_network
from fedids.core.settings import no_such_setting
from fedids.detection.peers.name_patterns import NamePattern


def checked_network(text: str) -> str:
    return str(require_network(text))


def checked_name(text: str) -> str:
    if pattern := NamePattern.parse(text):
        return str(pattern)
    raise ValueError(f"{text!r} is not a name, or a pattern like *.example.org")


def checked_name_or_network(text: str) -> str:
    try:
        return str(NamePattern.parse(text) or checked_network(text))
    except ValueError:
        raise ValueError(f"{text!r} is not a domain, an address, or a network like 10.1.0.0/16") from None


def _checked_path(text: str) -> str:
    if not Path(text).parts or ".." in Path(text).parts:
        raise ValueError(f"{text!r} matches no log. Name a folder or a file, as in logs/west.")
    return text


def with_known_keys(given: object, kind: type[BaseModel], what: str) -> object:
    """Refuse a wrong key in a table of which there may be many, and suggest one of that table's own."""
    if isinstance(given, dict) and (unknown := [key for key in given if key not in kind.model_fields]):
        raise ValueError(f"in {what}, {no_such_setting(str(unknown[0]), kind)}")
    return given


def _as_list(given: object) -> object:
    return given if isinstance(given, list | tuple) else [given]


ONE_OR_MORE = BeforeValidator(_as_list)
"""This validator lets a list of one value be written without brackets."""

Addresses = Annotated[tuple[Annotated[str, AfterValidator(checked_network)], ...], ONE_OR_MORE]
Names = Annotated[tuple[Annotated[str, AfterValidator(checked_name)], ...], ONE_OR_MORE]
NamesOrAddresses = Annotated[tuple[Annotated[str, AfterValidator(checked_name_or_network)], ...], ONE_OR_MORE]
Texts = Annotated[tuple[Annotated[str, StringConstraints(min_length=1)], ...], ONE_OR_MORE]
PathPatterns = Annotated[tuple[Annotated[str, AfterValidator(_checked_path)], ...], ONE_OR_MORE]
Files = Annotated[tuple[Path, ...], ONE_OR_MORE]
