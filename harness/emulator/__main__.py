"""python -m harness.emulator: prints the path of the stand-in driver, for C programs to load."""

from harness.emulator.host_build import stand_in_driver

print(stand_in_driver())
