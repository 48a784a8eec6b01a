"""The benchmarks behind docs/performance.md. Run them through scripts/bench."""
