"""H100 outputs of the kernels around attention, and small changes to them that must be noticed."""

import ml_dtypes
import numpy as np
import pytest
from command import ROOT, load, save, verify

CAPTURES = ROOT / "tests/data/ops"
BUGS = ROOT / "docs/cases"


def raise_one_logit(tensors):
    row = tensors["logits"][3, :150]
    row[np.abs(row).argmax()] *= 1.02


def choose_the_best_key_left_out(tensors):
    chosen, logits = tensors["topk_indices"][0], tensors["logits"][0, :1279]
    left_out = np.setdiff1d(np.arange(1279), chosen)
    chosen[logits[chosen].argmin()] = left_out[logits[left_out].argmax()]


def move_an_output_two_ulps(tensors):
    tensors["out"].view(np.uint16)[0, 0, 0] += 2


def move_a_code_two_steps(tensors):
    tensors["out_kv_cache"][1, 2, 0] ^= 2


def move_a_slot(tensors):
    tensors["slots"][0, 0] += 1


CHANGES = {
    "deepgemm-indexer": raise_one_logit,
    "vllm-indexer": raise_one_logit,
    "vllm-topk": choose_the_best_key_left_out,
    "sglang-topk": choose_the_best_key_left_out,
    "vllm-merge": move_an_output_two_ulps,
    "vllm-merge-triton": move_an_output_two_ulps,
    "sglang-merge": move_an_output_two_ulps,
    "vllm-cache-write": move_a_code_two_steps,
    "vllm-cache-store": move_a_code_two_steps,
    "sglang-cache-store": move_a_code_two_steps,
    "vllm-slots": move_a_slot,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_capture_passes_and_a_small_change_fails(name, tmp_path):
    path = CAPTURES / f"{name}.safetensors"
    for tier in ("bound", "tight"):
        assert verify(path, "--tier", tier, "--profile", "generic").case["verdict"] == "pass"
    tensors, metadata = load(path)
    CHANGES[name](tensors)
    assert verify(save(tmp_path / path.name, tensors, metadata)).case["verdict"] == "fail"


def test_deepgemms_paged_kernel_is_exact():
    case = verify(CAPTURES / "deepgemm-indexer.safetensors", "--tier", "exact").case
    assert (case["verdict"], case["differing"]) == ("pass", 0)


def test_the_recorded_sglang_fault_keeps_4096_keys_of_a_bucket():
    path = BUGS / "sglang-topk-overflow.safetensors"
    assert verify(path).returncode == 1
    tensors, _ = load(path)
    assert (np.diff(tensors["logits"][0]) > 0).all() and tensors["seq_lens"][0] == 4100
    assert sorted(tensors["topk_indices"][0]) == list(range(4096 - 512, 4096))


def test_the_recorded_vllm_fault_takes_its_scale_from_the_bits_of_fp16():
    path = BUGS / "vllm-indexer-cache-fp16.safetensors"
    assert verify(path).returncode == 1
    tensors, _ = load(path)
    pages = tensors["out_kv_cache"].reshape(2, -1)
    keys, scales = pages[:, :8192].reshape(-1, 128), pages[:, 8192:].view(np.float32).flatten()
    written = tensors["slot_mapping"] >= 0
    rows, slots = tensors["kv"][written], tensors["slot_mapping"][written]
    largest = np.maximum(rows.view(np.uint16).max(1), 1e-4)
    assert (scales[slots] == 2 ** np.ceil(np.log2(largest / 448))).all()
    codes = (rows.astype(np.float32) / scales[slots, None]).astype(ml_dtypes.float8_e4m3fn)
    assert (keys[slots] == codes.view(np.uint8)).all()
