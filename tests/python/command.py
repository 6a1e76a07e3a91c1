"""Runs the command, and reads and writes case files with NumPy alone."""

import json
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

ROOT = Path(__file__).resolve().parents[2]
LASTBIT = Path(os.environ.get("LASTBIT", ROOT / "build" / "lastbit")).resolve()
EXAMPLES = ROOT / "examples" / "captures"

DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "U8": np.uint8,
    "I32": np.int32,
    "I64": np.int64,
}


def run(*words, **options):
    command = [LASTBIT, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def verify(*words, **options):
    """The finished process, with the JSON report as `report` and its first case as `case`."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.json"
        done = run("verify", *words, "--json", report, **options)
        done.report = json.loads(report.read_text())
    done.case = next(iter(done.report["cases"]), None)
    return done


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def save(path, tensors, metadata):
    names = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
    header, data = {"__metadata__": metadata}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
        data += tensor.tobytes()
    return write_raw(path, header, data)


def load(path):
    raw = Path(path).read_bytes()
    (size,) = struct.unpack_from("<Q", raw)
    header, data = json.loads(raw[8 : 8 + size]), raw[8 + size :]
    metadata = header.pop("__metadata__")
    tensors = {
        name: np.frombuffer(data[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
        .reshape(entry["shape"])
        .copy()
        for name, entry in header.items()
    }
    return tensors, metadata
