"""The template environment of every page. It escapes all values, so text from logs stays text."""

import jinja2

from fedids.core.text import counted
from fedids.reports import wording

_FILTERS = (
    wording.whole,
    wording.capital,
    counted,
    wording.decimal,
    wording.in_family_order,
    wording.percent,
    wording.per_10_000,
    wording.points,
    wording.sentence,
    wording.size,
    wording.span,
)


def environment(*packages: str) -> jinja2.Environment:
    """Finds templates in the packages' `templates` folders, and then among the report's."""
    pages = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, "fedids.reports")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update({function.__name__: function for function in _FILTERS})
    pages.globals.update(MISSING=wording.MISSING, TERMS=wording.TERMS)
    return pages
