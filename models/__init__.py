"""Seeded networks of well-known architectures, for demonstrations, tests and benchmarks."""
