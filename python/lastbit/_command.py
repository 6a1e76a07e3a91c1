"""Finds and starts the command, which has one implementation, in C++."""

import functools
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn


def executable() -> str:
    """The command that was installed with this package; in a checkout, the one that was built."""
    for folder in sys.modules["lastbit"].__path__:  # An editable install has two.
        installed = Path(folder, "_bin", "lastbit")
        if installed.exists():
            return str(installed.absolute())
    checkout = Path(__file__).resolve().parents[2]
    return os.environ.get("LASTBIT", str(checkout / "build" / "lastbit"))


@functools.cache
def nvrtc_folders() -> str:
    """Where NVIDIA's wheels, which PyTorch's depend on, and conda have put NVRTC."""
    found = [path for entry in sys.path for path in Path(entry).glob("nvidia/*/lib/libnvrtc.so.*")]
    found += Path(sys.prefix).glob("lib/libnvrtc.so.*")
    return ":".join(dict.fromkeys(str(path.parent.absolute()) for path in found))


def environment() -> dict[str, str]:
    """Python kernels run in the environment that lastbit is installed in, which may have NVRTC."""
    return {"LASTBIT_PYTHON": sys.executable, "LASTBIT_NVRTC": nvrtc_folders(), **os.environ}


def main() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would keep that.
    try:
        os.execve(executable(), [executable(), *sys.argv[1:]], environment())
    except OSError as error:
        print(f"lastbit: cannot start {executable()}: {error.strerror}", file=sys.stderr)
        sys.exit(2)
