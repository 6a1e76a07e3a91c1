"""Each run of a Python kernel starts PyTorch anew, so a test module starts its runs together."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from command import verify

HERE = Path(__file__).parent


def only(*ids):
    return [word for pattern in ids for word in ("--only", pattern)]


def run_kernel(folder, kernel, *words, **variables):
    """The finished process, with its JSON report's cases by name as `cases`."""
    environment = os.environ | {"LASTBIT_PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    words = ("--kernel", kernel, "--device", "cpu", "--threads", 1, *words)
    done = verify(*words, cwd=folder, env=environment | variables)
    done.cases = {case["name"]: case for case in done.report["cases"]}
    done.verdicts = {name: case["verdict"] for name, case in done.cases.items()}
    return done


def run_together(folders, jobs):
    """Calls each of `jobs` with a folder of its own, and returns the results under its key."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        started = {key: pool.submit(job, folders.mktemp("run")) for key, job in jobs.items()}
    return {key: future.result() for key, future in started.items()}
