"""The template environment of the pages that show incidents: the console's, and a ticket."""

from datetime import UTC, datetime

import jinja2

from fedids.core.times import TO_THE_MINUTE
from fedids.detection.incidents.descriptions import description_of, details_of, facts_of
from fedids.reports import pictures, wording
from fedids.reports.pages import environment


def _moment(time: datetime | None, seconds: bool = True) -> str:
    if not time:
        return wording.MISSING
    return time.astimezone(UTC).strftime(f"{TO_THE_MINUTE}:%S" if seconds else TO_THE_MINUTE)


def incident_environment(*packages: str) -> jinja2.Environment:
    pages = environment(*packages)
    pages.filters.update(
        moment=_moment,
        minute=lambda time: _moment(time, seconds=False),
        description=description_of,
        details=details_of,
        facts=facts_of,
        picture=pictures.picture_of,
        picture_of_sizes=pictures.picture_of_sizes,
        axis=pictures.TimeAxis.around,
    )
    return pages
