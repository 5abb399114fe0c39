"""Incidents and what is done with them: recording, triage, cases, search and severity."""
