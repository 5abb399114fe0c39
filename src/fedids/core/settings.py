"""Reading and checking the settings that people write in TOML, with messages that name the key at fault."""

import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedids.core.errors import FedidsError
from fedids.core.records import NAME_ADVICE, NAME_PATTERN
from fedids.core.storage import check_format_version

Settings = TypeVar("Settings", bound=BaseModel)


def read_settings(path: Path, kind: type[Settings]) -> Settings:
    return check_settings(read_toml(path, kind), kind, path)


def read_toml(path: Path, kind: type[BaseModel], advice: str = "") -> dict[str, Any]:
    """Read a TOML file, and refuse it if its `format_version` is newer than that of `kind`."""
    try:
        given = tomllib.loads(path.read_text("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise FedidsError(f"{path} is not a TOML file in UTF-8: {error}. {advice}".rstrip()) from None
    if isinstance(given.get("format_version"), int) and "format_version" in kind.model_fields:
        check_format_version(path, given["format_version"], kind.model_fields["format_version"].default)
    return given


def check_settings(given: Mapping[str, Any], kind: type[Settings], path: Path | None = None) -> Settings:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # A value that fits no branch of a union has a problem with each; the first says enough.
        problems = {_key(problem["loc"]): _explain(problem, kind) for problem in reversed(error.errors())}
        message = "; ".join(reversed(problems.values()))
        raise FedidsError(f"{path}: {message}" if path else message) from None


def first_difference(given: BaseModel, other: BaseModel) -> str | None:
    """Return the key of a setting that `given` sets explicitly and `other` has another value for."""
    for name in sorted(given.model_fields_set):
        ours, theirs = getattr(given, name), getattr(other, name)
        if isinstance(ours, BaseModel):
            if inner := first_difference(ours, theirs):
                return f"{name}.{inner}"
        elif ours != theirs:
            return type(given).model_fields[name].alias or name
    return None


def with_options(given: object, defaults: Mapping[str, float], owner: str) -> object:
    """Check the options that a user gave a plug-in, and fill in its defaults for the rest."""
    if not isinstance(given, dict):
        return given
    if unknown := given.keys() - defaults.keys():
        raise ValueError(f"{owner} has no option {min(unknown)}; it has {', '.join(defaults) or 'none'}")
    return {**defaults, **given}


def setting_keys(kind: type[BaseModel], prefix: str = "") -> Iterator[str]:
    """Yield the key of every setting, as `section.name`."""
    for name, field in kind.model_fields.items():
        key = prefix + (field.alias or name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from setting_keys(field.annotation, f"{key}.")
        else:
            yield key


def no_such_setting(key: str, kind: type[BaseModel]) -> str:
    by_name = {full.rpartition(".")[2]: full for full in setting_keys(kind)}
    close = difflib.get_close_matches(key.rpartition(".")[2], by_name, 1)
    return f"there is no setting {key}" + (f"; did you mean {by_name[close[0]]}?" if close else "")


def _key(place: tuple[int | str, ...]) -> str:
    return ".".join(str(part) for part in place if "[" not in str(part) and part != "constrained-float")


def _explain(problem: Any, kind: type[BaseModel]) -> str:
    key, text = _key(problem["loc"]), problem["msg"]
    if problem["type"] == "missing":
        return f"{key} is missing"
    if problem["type"] == "extra_forbidden":
        return no_such_setting(key, kind)
    if problem["type"] == "value_error":
        error = problem["ctx"]["error"]
        return f"{key}: {error}" if key and not isinstance(problem["input"], dict) else str(error)
    if problem.get("ctx", {}).get("pattern") == NAME_PATTERN:
        return f"{problem['input']!r} cannot be a name. {NAME_ADVICE}"
    return f"{key} is {problem['input']!r}: {text[0].lower()}{text[1:]}"
