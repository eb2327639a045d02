"""The modules that FastVideo keeps under this name. Here they take any route."""
