"""python -m benchmarks.avx2 MODULE ARGUMENT...: a benchmark, as on a processor with AVX2 alone.

The peers choose their kernels by CPUID, so that is masked. It needs `cpuid_fault` in /proc/cpuinfo.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/avx2.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        environment = os.environ | {"LD_PRELOAD": library}
        sys.exit(subprocess.call([sys.executable, "-m", *sys.argv[1:]], env=environment))
