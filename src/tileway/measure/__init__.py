"""How results are judged and timed. Nothing here knows an operation by name."""
