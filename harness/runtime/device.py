"""A GPU, as the native runtime reaches it: a driver to load, and a source of engines."""

from harness.artifact.manifest import RegionSpec
from harness.artifact.store import Artifact
from harness.backends.tensorrt.engine import Engine, open_region


class Device:
    """The emulator has its own `driver` and `engine`, and `takes_cubins` is false there."""

    driver, takes_cubins = "libcuda.so.1", True

    def __init__(self, index: int = 0) -> None:
        self.index = index

    def engine(self, artifact: Artifact, region: RegionSpec) -> Engine:
        return open_region(artifact, region, self.index)
