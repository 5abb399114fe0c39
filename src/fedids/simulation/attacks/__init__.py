"""What the simulated attackers do. `fedids.simulation.attackers` lists them by name."""
