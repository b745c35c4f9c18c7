"""Regression runs: models by targets by precisions by environments."""
