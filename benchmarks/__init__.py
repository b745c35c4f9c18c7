"""Scripts behind the figures in docs/performance.md."""
