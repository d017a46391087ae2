import subprocess
import sys
from pathlib import Path


def test_properties_hold_on_a_second_device():
    file = Path(__file__).with_name("on_sim.py")
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", file]
    run = subprocess.run(command, capture_output=True, text=True, cwd=file.parents[2])
    assert run.returncode == 0, run.stdout + run.stderr
