"""The detector's checks on itself and on its inputs."""
