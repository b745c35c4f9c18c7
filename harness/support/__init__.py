"""The machine, the toolchain, options, atomic writes and diagnostics."""
