"""Checking, timing and tuning the CUDA target on a machine that has a GPU and little else.

`pack`, `cases` and `fused_reference` run where the project is installed; the rest runs there.
"""
