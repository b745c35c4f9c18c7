"""Timing artifacts beside their peers."""
