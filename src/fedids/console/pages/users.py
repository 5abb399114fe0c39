"""An administrator's page for the console's users."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from fedids.console.view import Administering, RequestView
from fedids.core.errors import FedidsError
from fedids.deployment.users import ROLES

router = APIRouter(prefix="/users")


@router.get("")
def users(view: Administering) -> Response:
    return _page(view)


@router.post("")
def change(
    view: Administering,
    do: Annotated[Literal["add", "reset", "role", "revoke"], Form()],
    name: Annotated[str, Form()],
    role: Annotated[str, Form()] = "",
) -> Response:
    users, author = view.users, view.user.name
    if not view.user.password_hash:  # the token would stop working, with nobody able to sign in
        raise FedidsError("add the first user with `fedids users add`")
    if name == author and do != "add":
        raise FedidsError(
            "you cannot change yourself here. Ask another administrator, or use `fedids users`."
        )
    if do == "add":
        return _page(view, (name, users.add(name, role, author)))
    if do == "reset":
        return _page(view, (name, users.reset(name, author)))
    if do == "role":
        users.set_role(name, role, author)
    else:
        users.revoke(name, author)
    return view.redirect("users", say=f"The user {name} is {f'now {role}' if do == 'role' else 'revoked'}.")


def _page(view: RequestView, password: tuple[str, str] | None = None) -> Response:
    return view.page("users.html", users=view.users.all().values(), roles=ROLES, password=password)
