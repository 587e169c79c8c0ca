"""Sharing work among forked processes."""

import subprocess
import sys

from studies import run

START = "import os, time; from qsweep._util.parallel import in_parallel\n"


def test_results_come_in_order_from_several_processes(tmp_path):
    code = """
offset = 10
def work(k):
    time.sleep(0.3 * (k == 0))
    return k + offset, os.getpid()
values, processes = zip(*in_parallel(work, range(4), 2))
print(values, len({*processes, os.getpid()}))
in_parallel(lambda k: 1 / k, range(2), 2)
"""
    output = run([sys.executable, "-c", START + code], tmp_path, ok=False)
    assert "(10, 11, 12, 13) 3" in output
    assert "ZeroDivisionError" in output


def test_no_process_outlives_a_killed_parent():
    code = """
def work(k):
    os.write(1, b"started\\n")
    time.sleep(20)
    os.write(1, b"outlived")
in_parallel(work, range(2), 2)
"""
    with subprocess.Popen([sys.executable, "-c", START + code], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
        parent.kill()
        assert parent.stdout.read(8) == b""  # the pipe closes only when the children have ended
