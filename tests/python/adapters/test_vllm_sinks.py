"""The suite's group of vLLM's sink tests."""

import json

import pytest
from runs import HERE, only, run_kernel

pytest.importorskip("torch")


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    words = ("--profile", "vllm-aiter-a16w16-gfx950", *only("vllm-sinks"))
    done = run_kernel(folder, f"{HERE}/sink_kernel.py:attention", *words)
    done.calls = list(map(json.loads, (folder / "facts.jsonl").read_text().splitlines()))
    return done


def test_an_empty_row_must_be_exactly_zero_and_its_sink(done):
    others = {name: verdict for name, verdict in done.verdicts.items() if verdict != "pass"}
    assert others == {"vllm-sinks-ragged-h40-bf16": "fail", "vllm-sinks-ragged-h48-bf16": "fail"}


def test_it_has_the_cases_of_vllm(done):
    def having(**facts):
        return [call for call in done.calls if facts.items() <= call.items()]

    ragged = [0, 1, 5, 23, 17]
    heads = {call["heads"] for call in having(lengths=ragged, type="bfloat16")}
    assert heads == {1, 4, 8, 12, 16, 24, 32, 40, 48, 64, 80}
    assert having(lengths=ragged, type="float8_e4m3fn", scales=[0.5, 0.25], heads=64)
    for name in ("bfloat16", "float16"):
        assert having(type=name, lengths=[0, 1, 4, 23], sinks=[-4, 6], heads=20, nan_between=True)
        assert having(type=name, lengths=[3, 3], sinks=[-3, 5], heads=8)
