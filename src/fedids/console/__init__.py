"""The web console: server-rendered pages over one party's folder."""
