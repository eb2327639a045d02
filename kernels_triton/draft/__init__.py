"""Speculative drafting."""
