"""The arithmetic behind FastVideo's flags: the tuned routes where they apply, and general steps for the rest."""
