"""One fedids plug-in of each kind. pyproject.toml names them."""
