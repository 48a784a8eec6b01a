"""The benchmarks behind docs/reference/performance.md. Run them through scripts/bench."""
