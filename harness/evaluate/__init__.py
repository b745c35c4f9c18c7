"""Checking and timing artifacts against peers, over one `Runner` interface."""
