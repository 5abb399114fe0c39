"""The template environment of every page. It escapes all values, so text from logs stays text."""

import re

import jinja2

from fedids.core.text import counted, printable
from fedids.reports import wording

_FILTERS = (
    wording.whole,
    wording.capital,
    counted,
    printable,
    wording.decimal,
    wording.in_family_order,
    wording.percent,
    wording.per_10_000,
    wording.points,
    wording.sentence,
    wording.size,
    wording.span,
)


def _as_text(value: object) -> object:
    """Escaping leaves in the characters that reorder a line or cannot be encoded, so replace those."""
    if type(value) is not str or value.isprintable():
        return value
    return re.sub(r"[^\t\r\n\xa0]+", lambda found: printable(found[0]), value)


def environment(*packages: str) -> jinja2.Environment:
    """Make an environment that finds templates in the packages' `templates` folders, then in the report's."""
    pages = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(name) for name in (*packages, "fedids.reports")]),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters.update({function.__name__: function for function in _FILTERS})
    pages.globals.update(MISSING=wording.MISSING, TERMS=wording.TERMS)
    return pages
