"""The filters of the list of incidents, as they travel in a page's address."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from fastapi import Query
from pydantic import BaseModel, Field

from fedids.detection.incidents.search import Filter


class Listing(BaseModel):
    """The filters of the list.

    An incident's page carries them too, to lead back and on to the next incident.
    """

    verdict: Literal["open", "true", "false", "all"] = "open"
    severity: str = ""
    family: str = ""
    host: str = Field("", max_length=300)
    tenant: str = Field("", max_length=300)
    role: Literal["", "source", "other"] = ""
    hours: int = Field(0, ge=0, le=24 * 3650)
    assigned: Literal["", "me", "nobody"] = ""
    page: int = Field(1, ge=1)

    @property
    def is_narrowed(self) -> bool:
        return bool(self.model_dump(exclude_defaults=True).keys() - {"verdict", "page"})

    def filter(self, user: str) -> Filter:
        """Make the store's filter. The text names one host if a role is given, and is otherwise a search."""
        text = self.host.strip() or None
        return Filter(
            severity=self.severity or None,
            family=self.family or None,
            host=text if self.role else None,
            text=None if self.role else text,
            verdict=None if self.verdict == "all" else self.verdict,
            since=datetime.now(UTC) - timedelta(hours=self.hours) if self.hours else None,
            assignee={"me": user, "nobody": ""}.get(self.assigned),
            tenant=self.tenant or None,
            role=self.role or None,
        )

    def query(self, **changes: Any) -> str:
        """Write the filters, with any changes, as a query string. A change leads back to the first page."""
        changed = self.model_copy(update={"page": 1, **changes} if changes else None)
        return "?" + urlencode(changed.model_dump(exclude_defaults=True))


Listed = Annotated[Listing, Query()]
