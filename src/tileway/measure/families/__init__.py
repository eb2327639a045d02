"""Each family's oracle, smoke checks, shapes, benchmarks and peers."""
