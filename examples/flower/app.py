"""Flower ships this file to every node. The code behind it is each node's own installation of fedids."""

from fedids.deployment.flower_app import client, server

__all__ = ["client", "server"]
