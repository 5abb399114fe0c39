"""The release's number, which both distributions are built with."""

VERSION = "0.3.0"
