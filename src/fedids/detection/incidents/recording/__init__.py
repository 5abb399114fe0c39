"""Turning the detectors' findings into stored incidents."""
