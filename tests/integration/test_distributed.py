"""DTensor and DDP, by value, in several processes on loopback."""

import os
import subprocess
import sys

import pytest

from tests.support.as_a_user import ROOT


@pytest.mark.parametrize(("count", "last"), [(2, "data_parallel"), (4, "on_a_square_mesh")])
def test_processes(count, last, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    logs = [tmp_path / f"{rank}.log" for rank in range(count)]
    processes = []
    for rank, log in enumerate(logs):
        command = [
            sys.executable,
            "-m",
            "tests.integration.distributed_worker",
            str(rank),
            str(count),
            tmp_path / "store",
        ]
        with log.open("w") as output:
            processes.append(
                subprocess.Popen(command, cwd=ROOT, env=environment, stdout=output, stderr=output)
            )
    try:
        codes = [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert codes == [0] * count, "\n".join(log.read_text()[-3000:] for log in logs)
    assert all(last in log.read_text() for log in logs)
