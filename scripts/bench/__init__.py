"""The benchmarks that produce the figures in docs/performance.md. Run them through scripts/benchmark.py."""
