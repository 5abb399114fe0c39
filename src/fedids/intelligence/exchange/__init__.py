"""The protocol by which sites compare sightings without showing them to the coordinator.

A subject is an address, a name or a TLS client, and travels only as a token. `correlator` is the
coordinator's side and lists the steps, `reporter` is a site's side, and `evaluator` a keeper's.
"""
