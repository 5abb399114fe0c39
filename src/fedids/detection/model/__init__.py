"""Using a model at a site: scoring, calibration, explanation, and measuring what it adds."""
