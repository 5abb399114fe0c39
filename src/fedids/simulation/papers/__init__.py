"""The two papers' experiments. Each has a module, and its recipe as an ordinary config file beside it."""

from fedids.simulation.papers import heterogeneous, ngn

PAPERS = {paper.name: paper for paper in (heterogeneous.PAPER, ngn.PAPER)}
