"""The people who may sign in to one folder's console.

A password is 144 random bits and never chosen, so its SHA-256 hash cannot be searched and guessing is futile.
"""

import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, get_args

from fedids.core.authors import PROGRAM
from fedids.core.databases import write_lock
from fedids.core.errors import FedidsError
from fedids.core.records import Digest, Record, digest
from fedids.core.storage import write_file
from fedids.core.versioned import Versioned, read_versioned
from fedids.outputs.response.actions import POLICY

USERS_FILE = "users.json"

UserRole = Literal["viewer", "analyst", "administrator"]
ROLES: tuple[UserRole, ...] = get_args(UserRole)
"""Each role may do all that the one before it may."""


class User(Record):
    """A user of the console.

    A revoked user has no `password_hash`, and keeps the name so that nobody reuses it.
    """

    name: str
    role: UserRole
    password_hash: Digest | None = None
    changed: datetime | None = None
    changed_by: str = ""

    def may(self, role: UserRole) -> bool:
        return ROLES.index(self.role) >= ROLES.index(role)


class _UsersFile(Versioned):
    users: tuple[User, ...] = ()


class Users:
    """The users of one folder.

    The file is read at every call, so a change holds at once in a running console.
    """

    def __init__(self, folder: Path) -> None:
        self._path = folder / USERS_FILE

    def all(self) -> dict[str, User]:
        if not self._path.exists():
            return {}
        stored = read_versioned(self._path, _UsersFile, "Restore it, or remove it and add the users again.")
        return {user.name: user for user in stored.users}

    def signing_in(self, name: str, password: str) -> User | None:
        user, given = self.all().get(name.strip().lower()), digest(password.strip().encode(errors="replace"))
        return user if user and secrets.compare_digest(given, user.password_hash or "") else None

    def add(self, name: str, role: str, author: str) -> str:
        """Add a user, and return the password. Only its hash is stored."""
        name = name.strip().lower()
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name) or name in (PROGRAM, POLICY):
            raise FedidsError(
                f"'{name}' cannot be a user's name. Use up to 64 letters, digits, dots, dashes and @, "
                f"other than {PROGRAM} and {POLICY}."
            )
        password = _new_password()
        with self._editing() as users:
            if name in users:
                raise FedidsError(f"there is a user {name} already. Reset the password to get a new one.")
            user = User(name=name, role=_checked(role), password_hash=digest(password.encode()))
            users[name] = _changed(user, author)
        return password

    def reset(self, name: str, author: str) -> str:
        """Return a new password. This ends the user's sessions, and lets a revoked user back in."""
        password = _new_password()
        self._change(name, author, password_hash=digest(password.encode()))
        return password

    def set_role(self, name: str, role: str, author: str) -> None:
        self._change(name, author, role=_checked(role))

    def revoke(self, name: str, author: str) -> None:
        self._change(name, author, password_hash=None)

    def revoke_all(self) -> list[str]:
        """Revoke every user, and return the names of those who could sign in until now."""
        names = [user.name for user in self.all().values() if user.password_hash]
        for name in names:
            self.revoke(name, PROGRAM)
        return names

    def _change(self, name: str, author: str, **changes: object) -> None:
        name = name.strip().lower()
        with self._editing() as users:
            if name not in users:
                raise FedidsError(f"{self._path.parent} has no user {name}")
            users[name] = _changed(users[name].model_copy(update=changes), author)

    @contextmanager
    def _editing(self) -> Iterator[dict[str, User]]:
        with write_lock(self._path.parent):
            yield (users := self.all())
            content = _UsersFile(users=tuple(users.values())).model_dump_json(indent=1)
            write_file(self._path, content.encode(), private=True)


def _new_password() -> str:
    return secrets.token_urlsafe(18)


def _changed(user: User, author: str) -> User:
    return user.model_copy(update={"changed": datetime.now(UTC), "changed_by": author})


def _checked(role: str) -> UserRole:
    for known in ROLES:
        if known == role.strip().lower():
            return known
    raise FedidsError(f"there is no role '{role}'. Choose from: {', '.join(ROLES)}")
