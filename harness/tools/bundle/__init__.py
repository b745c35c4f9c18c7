"""An artifact with the runtime that it needs, for Python or as a CMake project."""
