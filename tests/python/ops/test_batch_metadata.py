"""Metadata checks, against values worked out by hand."""

import json
import subprocess

import pytest

import lastbit
from lastbit._command import executable

# A decode and two prefills, on pages of 4.
BATCH = {
    "seq_lens": [5, 8, 3],
    "qo_indptr": [0, 1, 3, 6],
    "block_table": [[7, 2], [0, 5], [3]],
    "page_size": 4,
}


def findings(**fields):
    found = lastbit.check_metadata(**{**BATCH, **fields})
    return [(finding.field, finding.request, finding.expected) for finding in found]


def test_builds_every_field():
    settings = {
        "kernel_page_size": 2,
        "padded_requests": 4,
        "padded_tokens": 8,
        "decode_threshold": 1,
        "max_prefill_keys": 11,
        "workspace": 7,
        "heads": 2,
        "head_multiple": 4,
        "num_kv_splits": 2,
    }
    built = lastbit.build_metadata(**BATCH, **settings)
    assert built == {
        "kv_indptr": [0, 3, 7, 9, 9],
        "kv_indices": [14, 15, 4, 0, 1, 10, 11, 6, 7],
        "kv_last_page_len": [1, 2, 1, 0],
        "kv_indices_capacity": 16,
        "padded_seq_lens": [5, 8, 3, 0],
        "positions": [4, 6, 7, 0, 1, 2],
        "slot_mapping": [8, 22, 23, 12, 13, 14, -1, -1],
        "num_decodes": 1,
        "num_prefills": 2,
        "num_decode_tokens": 1,
        "num_prefill_tokens": 5,
        "prefill_chunk_indptr": [1, 3],
        "cu_seqlen_ks": [0, 0, 8, 8, 8],
        "cu_seqlen_ke": [7, 8, 9, 10, 11],
        "context_lens": [6, 0],
        "chunk_starts": [[0, 0], [4, 4]],
        "chunk_seq_lens": [[4, 0], [2, 0]],
        "head_map": [0, 0, 1, 1],
        "head_unmap": [0, 2],
        "kv_split_indptr": [0, 2, 4, 6],
        "kv_split_starts": [0, 3, 0, 4, 0, 2],
        "kv_split_ends": [3, 5, 4, 8, 2, 3],
    }
    assert findings(**settings, **built) == []


def splits(starts, ends):
    return {
        "kv_split_indptr": [0, 1, 3, 4],
        "kv_split_starts": [0, *starts, 0],
        "kv_split_ends": ends and [5, *ends, 3],
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"kernel_page_size": 1, "kv_last_page_len": [1, 4, 3]},
            [("kv_last_page_len", 1, 1), ("kv_last_page_len", 2, 1)],
        ),
        ({"kernel_page_size": 1, "kv_indices_capacity": 6}, [("kv_indices_capacity", 1, 24)]),
        ({"kv_indices": [7, 2, 0, 5]}, [("kv_indices", 2, 5)]),
        ({"kv_indices": [7, 2, 0, 5, 3, 99]}, []),
        ({"kv_indptr": [0, 2, 4, 5, 5, 8]}, [("kv_indptr", None, 5)]),
        ({"slot_mapping": [8, 22, 23, 12, 13, 14, 0]}, [("slot_mapping", None, -1)]),
        ({"seq_lens": [5, 1, 3]}, [("seq_lens", 1, 2)]),
        ({"seq_lens": [9, 8, 3]}, [("block_table", 0, 3)]),
        ({"prefill_chunk_indptr": [0, 1, 3], "cu_seqlen_ks": [0, 0, 0, 8, 8, 8]}, []),
        (
            {"prefill_chunk_indptr": [0, 3], "max_prefill_keys": 13},
            [("prefill_chunk_indptr", 2, 2)],
        ),
        ({"decode_threshold": 2, "num_decodes": 1}, [("num_decodes", 2, 2)]),
        ({"heads": 6, "head_map": [*range(6)] * 2}, [("head_map", None, 16)]),
        ({"heads": 8, "head_map": [*range(8)] * 2, "head_unmap": [*range(8)]}, []),
        ({"heads": 8, "head_unmap": [*range(8)]}, [("head_unmap", None, 2)]),
        (splits([4, 0], [8, 4]), []),
        (splits([0, 8], None), []),
        (splits([0, 9], None), []),
        (splits([0, 9], [8, 8]), []),
        (splits([0, 9], [8, 12]), [("kv_split_starts", 1, 8)]),
        (splits([1, 9], None), [("kv_split_starts", 1, 0)]),
        ({"block_table": [[7, 2], [7, 5], [3]], "slot_mapping": [8, 22, 23, 12, 13, 14]}, []),
        (
            {"block_table": [[7, 2], [0, 5], [2]], "slot_mapping": [8, 22, 23, 8, 9, 10]},
            [("slot_mapping", 2, None)],
        ),
        (splits([0, 4], [5, 8]), [("kv_split_starts", 1, 5)]),
        (splits([0, 4], [3, 8]), [("kv_split_starts", 1, 3)]),
        (splits([0, 4], [4, 7]), [("kv_split_ends", 1, 8)]),
    ],
)
def test_a_finding_names_the_field_the_request_and_the_right_value(fields, expected):
    assert findings(**fields) == expected


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"kv_indtpr": [0]}, "kv_indptr"),
        ({}, "no derived field"),
        ({"num_decodes": 1}, "without 'decode_threshold'"),
        ({"kv_indptr": [0.5]}, "must hold integers"),
        ({"kv_indices": [7, 2, 0, 5, 3, 2**64 - 1]}, "too large"),
        ({"kernel_page_size": 3}, "does not divide"),
    ],
)
def test_bad_input_is_an_error(fields, message):
    with pytest.raises(ValueError, match=message):
        findings(**fields)


def test_takes_arrays():
    numpy = pytest.importorskip("numpy")
    assert findings(page_size=numpy.int32(4), kv_indptr=numpy.array([0, 2, 4, 6])) == [
        ("kv_indptr", 2, 5)
    ]


def test_the_command_reports_and_builds_a_case_that_verifies(tmp_path):
    batch, built = tmp_path / "batch.json", tmp_path / "built.safetensors"
    batch.write_text(json.dumps({**BATCH, "kv_last_page_len": [1, 0, 3]}))
    process = subprocess.run(
        [executable(), "check-metadata", batch, "-o", built], capture_output=True, text=True
    )
    assert process.returncode == 1
    assert "request 1: kv_last_page_len[1] is 0, but should be 4" in process.stdout
    assert lastbit.verify(built).verdict == "pass"
    with pytest.raises(ValueError, match=r"absent\.safetensors"):
        lastbit.verify(tmp_path / "absent.safetensors")


SETTINGS = {"kernel_page_size": 2, "decode_threshold": 1, "max_prefill_keys": 9, "chunk_length": 4}
ENGINES = {
    "indexer_cu_seq_lens": [0, 8, 0, 3],
    "total_seq_lens": [8, 3],
    "token_start": [1, 3],
    "token_end": [3, 6],
    "decode_lens": [1],
    "requires_padding": 0,
    "schedule_metadata": [[0, 0], [0, 0], [1, 0]],
    "kernel_block_table": [[14, 15, 4, 0], [0, 1, 10, 11], [6, 7, 0, 0]],
    "batch_order": [0, 1, 2],
    "actual_seq_lengths_q": [1],
    "prefill_qo_indptr": [0, 2, 5],
    "prefill_seq_lens": [8, 3],
    "prefill_positions": [6, 7, 0, 1, 2],
    "chunk_cu_seq_lens": [[0, 4, 4], [0, 2, 2]],
    "chunk_seq_tot": [4, 2],
    "chunk_max_seq_lens": [4, 2],
}


def test_builds_the_engines_own_fields_on_request(tmp_path):
    common = lastbit.build_metadata(**BATCH, **SETTINGS)
    assert (
        lastbit.build_metadata(**BATCH, **SETTINGS, num_sms=2, all_fields=True) == common | ENGINES
    )
    assert findings(**SETTINGS, **ENGINES) == []


@pytest.mark.parametrize("name", ENGINES)
def test_a_wrong_entry_of_an_engines_field_is_found(name):
    numpy = pytest.importorskip("numpy")
    wrong = numpy.array(ENGINES[name])
    wrong.flat[0] += 1
    assert {field for field, *_ in findings(**SETTINGS, **ENGINES | {name: wrong})} == {name}


DECODES = {"seq_lens": [600, 0, 257], "qo_indptr": None, "block_table": None, "decode_threshold": 1}
TABLE = [[position / 8, -position] for position in range(8)]
LOOKED_UP = [[[TABLE[position]]] for position in (4, 6, 7, 0, 1, 2, 5)]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"qo_indptr": [0, 1, 3, 6, 6, 6]}, []),
        ({"qo_indptr": [0, 1, 3, 6, 7, 8]}, []),
        ({"qo_indptr": [0, 1, 3, 6, 6, 60]}, [("qo_indptr", None, 6)]),
        ({"query_lens": [1, 2, 3]}, []),
        ({"query_lens": [1, 2, 3], "qo_indptr": [0, 1, 2, 6]}, [("qo_indptr", 1, 3)]),
        ({"query_lens": [1, 2, 3], "qo_indptr": [0, 1, 3, 6, 0]}, [("qo_indptr", None, 6)]),
        ({"query_lens": [1, 2, 3], "qo_indptr": [0, 1, 3]}, [("qo_indptr", 2, 4)]),
        ({"decode_threshold": 2, "requires_padding": False}, [("requires_padding", None, 1)]),
        ({"decode_threshold": 2, "actual_seq_lengths_q": [1, 3, 19]}, []),
        (
            {"decode_threshold": 2, "actual_seq_lengths_q": [1, 3, 20]},
            [("actual_seq_lengths_q", None, 3)],
        ),
        ({"decode_threshold": 2, "batch_order": [1, 0, 2]}, []),
        ({"decode_threshold": 2, "batch_order": [0, 2, 1]}, [("batch_order", 1, None)]),
        ({"kernel_block_table": [[7, 2], [0, 5], [3, 99]]}, []),
        (DECODES | {"schedule_metadata": [[0, 0], [0, 2], [2, 1], [3, 0]]}, []),
        (DECODES | {"schedule_metadata": [[0, 0], [2, 1]]}, [("schedule_metadata", 2, None)]),
        (
            DECODES | {"schedule_metadata": [[0, 0], [0, 3], [3, 0]]},
            [("schedule_metadata", 0, None)],
        ),
        (
            DECODES | {"schedule_metadata": [[0, 0], [2, 0], [0, 1], [3, 0]]},
            [("schedule_metadata", 0, None)],
        ),
        ({"attn_mask": [[False, True], [False, False]]}, []),
        ({"attn_mask": [[1, 1], [0, 1]]}, [("attn_mask", None, None)]),
        ({"attn_mask": [[0, 0], [0, 0]]}, [("attn_mask", None, None)]),
        ({"cos_cache": TABLE, "cos": LOOKED_UP}, []),
        ({"sin_cache": TABLE, "sin": [TABLE[5], *LOOKED_UP[1:]]}, [("sin", 0, None)]),
        ({"cos_cache": TABLE[:7], "cos": LOOKED_UP}, [("cos_cache", 1, 8)]),
    ],
)
def test_a_field_with_many_right_values_is_held_to_its_rule(fields, expected):
    assert findings(**fields) == expected


def test_vllm_ascends_context_lens_are_pointed_to_their_name():
    found = lastbit.check_metadata(**BATCH, decode_threshold=1, context_lens=[8, 3])
    assert found and all("'prefill_seq_lens'" in finding.message for finding in found)
