"""Logins and web requests, from the logs that hosts keep of themselves."""
