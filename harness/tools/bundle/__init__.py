"""An artifact with all that it needs to run, but for numpy and NVIDIA's libraries."""
