"""lastbit's rounding against ml_dtypes and NumPy, on every 16-bit input."""

import subprocess

import ml_dtypes
import numpy as np
import pytest
from command import LASTBIT

TYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3fn": ml_dtypes.float8_e4m3fn,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2": ml_dtypes.float8_e5m2,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", ["fp16", "bf16"])
@pytest.mark.parametrize("target", TYPES)
def test_every_16_bit_input(source, target):
    inputs = np.arange(1 << 16, dtype=np.uint16).view(TYPES[source]).astype(np.float32)
    if target == "e2m1":  # It has no NaN to give.
        inputs = inputs[~np.isnan(inputs)]
    tool = LASTBIT.parent / "tests" / "round_floats"
    words = subprocess.run([tool, target], input=inputs.tobytes(), capture_output=True, check=True)
    codes, values = np.frombuffer(words.stdout, np.uint32).reshape(-1, 2).T

    expected = inputs.astype(TYPES[target])
    np.testing.assert_array_equal(values.view(np.float32), expected.astype(np.float32))
    numbers = ~np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(codes[numbers], expected.view(f"u{expected.itemsize}")[numbers])
