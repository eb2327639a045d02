"""How results are judged and timed. Only `families/` and `suites/` know an operation by name."""
