"""Models with random weights and synthetic corpora, for tests and benchmarks."""
