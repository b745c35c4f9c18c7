"""A bundle's `__main__.py`. It must start on any Python, to say which one it needs."""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    needed, running = (folder / "lib" / "PYTHON").read_text(), "{}.{}".format(*sys.version_info)
    if needed != running:
        advice = f"Run it with python{needed}, or make it again with --python {running}."
        print(f"error: This is made for Python {needed}. {advice}", file=sys.stderr)
        sys.exit(3)
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder / "lib"))
    __import__((folder / "lib" / "MAIN").read_text(), fromlist=["main"]).main(folder)
