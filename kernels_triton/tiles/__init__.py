"""Tile means, their scores, top-k and the gate."""
