"""Users as an earlier release's `fedids users` stored them, with the passwords that it printed."""

import shutil

from tests.console.support import Visitor
from tests.paths import STORED

PASSWORDS = {
    "ana": "WQsXtCKd4lw6Wk5Aii52MH9-",
    "ben": "g-3Rp-s20v61wmlErwkXeoYi",
    "cy": "bhVCKGtf3Xorh2jKazDLpBXD",
}


def test_they_sign_in_with_their_roles_unless_they_were_revoked(state):
    shutil.copy(STORED / "users-1/users.json", state)
    console = Visitor(state)
    ana, ben, cy = (console.signed_in(*user) for user in PASSWORDS.items())
    assert [one.first.status for one in (ana, ben, cy)] == [200, 200, 401]
    assert [one.get("users").status for one in (ana, ben)] == [200, 403]
    assert console.signed_in("ana", PASSWORDS["ben"]).first.status == 401
