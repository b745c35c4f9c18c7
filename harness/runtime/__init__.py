"""Running an artifact: the C++ runtime in native/, and Python's face on it."""
