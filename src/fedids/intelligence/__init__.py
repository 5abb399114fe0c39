"""What is learned from incidents: sightings, campaigns, indicators and analysts' verdicts."""
