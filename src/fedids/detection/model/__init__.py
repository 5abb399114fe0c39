"""A model at a site: scoring, calibration and explanation."""
