"""Analysts' verdicts and suppressions, and the traffic that each one covers."""
