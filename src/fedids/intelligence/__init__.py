"""Puts incidents to further use: as sightings and indicators that sites share, and as labels from verdicts.

`feeds` reads an operator's own threat intelligence, and `exchange` is the protocol between sites.
"""
