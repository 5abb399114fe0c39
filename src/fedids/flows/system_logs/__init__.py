"""Reads logins and web requests, together called actions, from the logs that hosts keep themselves."""
