"""Ascend's decode in a captured graph, as vllm-ascend replays it."""

from __future__ import annotations

from typing import Any

import torch

_LENGTHS = "actual_seq_kvlen"


def _with_padding_request(call: dict[str, Any]) -> dict[str, Any]:
    """A graph has a fixed batch size, which requests without keys fill up."""
    requests = len(call[_LENGTHS])
    count = len(call["query"]) // requests
    ends = call["actual_seq_qlen"]
    if ends is not None and ends != [count * (i + 1) for i in range(requests)]:
        raise NotImplementedError("in a graph, every request has as many queries")
    padded = {
        name: torch.cat([call[name], call[name].new_zeros(rows, *call[name].shape[1:])])
        for name, rows in (("query", count), ("query_rope", count), ("block_table", 1))
    }
    padded_ends = None if ends is None else [*ends, ends[-1] + count]
    return call | padded | {_LENGTHS: [*call[_LENGTHS], 0], "actual_seq_qlen": padded_ends}


def _fixed_parts(call: dict[str, Any]) -> dict[str, object]:
    """What a graph holds for good."""
    return {
        name: (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value
        for name, value in call.items()
        if name != _LENGTHS
    }


class _Graph:
    """The operator plans its work on the host, so each replay waits for a new plan."""

    def __init__(self, torch_npu: Any, call: dict[str, Any]) -> None:
        self._npu, self._operator = torch_npu.npu, torch_npu.npu_fused_infer_attention_score_v2.out
        self._buffers = {
            name: torch.zeros_like(value)
            for name, value in call.items()
            if isinstance(value, torch.Tensor)
        }
        query = call["query"]
        before, after = call["input_layout"].split("_")
        self._out = query.new_empty([query.shape[before.index(axis)] for axis in after])

        # The dummy batch of the capture has only the queries' own keys.
        requests = len(call[_LENGTHS])
        self._call = call | self._buffers | {_LENGTHS: [len(query) // requests] * requests}
        self._operands = (self._call.pop("query"), *[self._call.pop("key")] * 2)
        workspace = torch_npu._npu_fused_infer_attention_score_v2_get_max_workspace(
            *self._operands, **self._call
        )
        self._call |= {"workspace": workspace, "out": [self._out, query.new_empty(len(query))]}
        self._update_stream, self._graph = self._npu.Stream(), self._npu.NPUGraph()
        with self._npu.graph(self._graph):
            stream = self._npu.current_stream()
            self._planned = self._npu.ExternalEvent()
            self._planned.wait(stream)
            self._planned.reset(stream)
            self._npu.graph_task_group_begin(stream)
            self._operator(*self._operands, **self._call)
            self._task = self._npu.graph_task_group_end(stream)

    def replay(self, call: dict[str, Any]) -> torch.Tensor:
        for name, buffer in self._buffers.items():
            buffer.copy_(call[name])
        self._out.fill_(torch.nan)
        self._npu.current_stream().synchronize()
        self._graph.replay()
        with self._npu.stream(self._update_stream):
            self._npu.graph_task_update_begin(self._update_stream, self._task)
            self._operator(*self._operands, **self._call | {_LENGTHS: call[_LENGTHS]})
            self._npu.graph_task_update_end(self._update_stream)
            self._planned.record(self._update_stream)
        self._npu.synchronize()
        return self._out


class GraphedDecode:
    """Stands for npu_fused_infer_attention_score_v2. A graph serves until the shapes change."""

    def __init__(self, torch_npu: Any) -> None:
        self._torch_npu = torch_npu
        self._graph: _Graph | None = None
        self._fixed: dict[str, object] = {}

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, _value: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, None]:
        call = _with_padding_request({"query": query, "key": key, **options})
        fixed = _fixed_parts(call)
        if self._graph is None or fixed != self._fixed:
            self._graph, self._fixed = _Graph(self._torch_npu, call), fixed
        return self._graph.replay(call)[:, : len(query)].clone(), None
