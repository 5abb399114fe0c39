"""The protocol by which sites compare sightings without showing them to the coordinator."""
