"""Thin layers that put the operations inside other programs. Each imports its host only when used."""
