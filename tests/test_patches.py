import subprocess
import sys
import tomllib

from tests.support import ROOT


def test_each_defect_names_a_module_and_a_version():
    for file in ROOT.glob("patches/*/defect.toml"):
        defect = tomllib.loads(file.read_text())
        assert (ROOT / defect["fixed_by"]).is_file() and defect["versions"], file


def test_the_command_tells_present_from_gone():
    names = ["concat_split_cycle_1", "resize_linear_fractional_scale"]
    output = subprocess.check_output([sys.executable, "-m", "patches", *names], cwd=ROOT, text=True)
    gone, present, verdict = output.splitlines()
    assert gone.startswith("gone") and present.startswith("present") and "off by" in present
    assert verdict.endswith("break_cycles.py.")
