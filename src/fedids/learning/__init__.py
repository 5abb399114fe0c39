"""How a federation learns: its settings and plan, the algorithms, and training at a site."""

from fedids.learning import strategies  # noqa: F401  (This import registers the built-in algorithms.)
