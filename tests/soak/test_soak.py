"""Over a thousand seeded faults, in parts that each have a run of their own: `make soak`, as root.

SOAK_SEEDS chooses other seeds, as in "2 3".
"""

import json
import os
import subprocess
import sys

import pytest

from tests.soak.workloads import parts
from tests.workspace import ROOT

PARTS = parts(list(map(int, seeds.split()))) if (seeds := os.environ.get("SOAK_SEEDS")) else parts()


@pytest.mark.soak
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("part", PARTS, ids=str)
def test_part(part, tmp_path, record_property):
    command = [sys.executable, "-m", "tests.soak.part", part.workload, str(part.seed), tmp_path]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    log, fired = tmp_path / "part.log", tmp_path / "fired.json"
    replay = f'make soak SOAK_SEEDS={part.seed} ARGS="-k {part.workload}"'
    print(f"The files of {part} are in {tmp_path}. To replay it alone: {replay}")

    with log.open("w") as file:
        done = subprocess.run(
            [ROOT / "tests/multinode/enclose", *command], cwd=ROOT, env=variables, stdout=file, stderr=file
        )

    record_property("fired", json.loads(fired.read_text()) if fired.exists() else {})
    if done.returncode:
        pytest.fail(f"{log.read_text()[-6000:]}\nTo replay it alone: {replay}", pytrace=False)
