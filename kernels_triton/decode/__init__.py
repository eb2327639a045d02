"""Decode attention, and the merging of its parts."""
