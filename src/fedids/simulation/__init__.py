"""Simulated federations: partitions, attackers, baselines, the papers' set-ups and demo traffic."""
