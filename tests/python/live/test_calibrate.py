"""Findings and `calibrate`, on PyTorch kernels with a convention, a shortcut or a fault."""

import json
import os
import sys

import command
import pytest
from harness import KERNELS, verify

pytest.importorskip("torch")
tomllib = pytest.importorskip("tomllib")

# A few small cases that between them show every trait.
CASES = ("dense", "witness-", "empty", "sinks-extreme+0", "pages-16")
ONLY = [word for case in CASES for word in ("--only", case)]
KEYS = {
    "base2": {"lse_base": "2"},
    "lse_without_sink__nan_rows": {"lse_sink": "excluded", "empty_rows_nan": True},
    "stale_rows__finite_sinks": {"empty_rows_unwritten": True, "infinite_sinks": False},
    "page_tail": {"reads_page_tail": True},
    "prescaled_base2": {"query_prescale": "base2"},
    "q_fp8_rows": {"query_type": "e4m3fn", "query_scale": "row"},
    "q_mxfp4": {"query_type": "mxfp4"},
    "weights_fp8": {"weights": "e4m3fn"},
    "weights_truncated__output_truncated": {
        "weight_rounding": "truncate",
        "output_rounding": "truncate",
    },
}


def spec(style):
    return KERNELS / f"styled.py:{style}"


def calibrate(folder, style):
    """The finished process, with the profile's contract as `contract`."""
    done = command.run(
        *("calibrate", "--kernel", spec(style), "--dtypes", "bf16", "-o", "found.toml", *ONLY),
        cwd=folder,
        env=os.environ | {"LASTBIT_PYTHON": sys.executable},
    )
    done.contract = tomllib.loads((folder / "found.toml").read_text()).get("contract", {})
    return done


@pytest.mark.parametrize("style", KEYS)
def test_calibrate_declares_a_trait_and_its_profile_holds_on_other_inputs(tmp_path, style):
    done = calibrate(tmp_path, style)
    assert done.returncode == 0, done.stdout
    assert KEYS[style].items() <= done.contract.items()
    flags = ("--profile", "found.toml", "--dtypes", "bf16", "--seed", 1, *ONLY)
    assert verify(tmp_path, spec(style), *flags).status == 0


@pytest.mark.parametrize("fault", ["scale_high", "weights_e5m2", "scores_rounded", "sink_lost"])
def test_no_key_excuses_a_fault(tmp_path, fault):
    done = calibrate(tmp_path, fault)
    assert done.returncode == 1 and "No convention or shortcut explains" in done.stdout


def test_a_narrowed_profile_fails_a_later_loss_of_precision(tmp_path):
    assert calibrate(tmp_path, "weights_fp32").contract["weights"] == "fp32"
    flags = ("--profile", "found.toml", "--dtypes", "bf16", "--only", "dense")
    assert verify(tmp_path, spec("plain"), *flags).status == 1


def test_a_convention_is_one_finding_and_does_not_bury_a_fault(tmp_path):
    done = verify(tmp_path, spec("base2__last_key_lost"), "--dtypes", "bf16", *ONLY)
    fault, convention = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert done.status == 1 and 'lse_base = "2"' in convention["profile"]
    assert "no weight" in fault["summary"] and "profile" not in fault
    assert done.verdicts()["witness-bf16"] == "fail"  # It has a row of over 300 keys.
    assert done.verdicts()["dense-bf16"] == "pass"


@pytest.mark.parametrize(
    "style", ["cubic_exp__lazy_max__two_levels", "fixed_max__ties_away", "tf32__finite_mask"]
)
def test_a_harmless_shortcut_needs_no_key(tmp_path, style):
    families = ("--only", "bias", "--only", "rising", "--only", "causal-2", "--only", "tied")
    done = verify(tmp_path, spec(style), *ONLY, *families)
    assert done.status == 0, done.stdout
