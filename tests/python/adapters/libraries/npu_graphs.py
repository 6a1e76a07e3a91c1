"""Stands in for the graphs of torch.npu. A replay waits at an event until that is recorded."""

import contextlib
import types

_state = types.SimpleNamespace(capturing=None, group=None, stream=None, pending=[])


class Stream:
    def synchronize(self):
        synchronize()


class NPUGraph:
    def __init__(self):
        self.steps = []  # Each returns False if it must wait.

    def replay(self):
        _state.pending += self.steps
        _run_pending()


class ExternalEvent:
    recorded = False

    def wait(self, stream):
        _state.capturing.steps.append(lambda: self.recorded)

    def reset(self, stream):
        _state.capturing.steps.append(lambda: setattr(self, "recorded", False))

    def record(self, stream):
        self.recorded = True
        _run_pending()


_DEFAULT_STREAM = Stream()


def _run_pending():
    while _state.pending and _state.pending[0]() is not False:
        del _state.pending[0]


def synchronize():
    assert not _state.pending, "the device would wait for ever"


def current_stream():
    return _state.stream or _DEFAULT_STREAM


@contextlib.contextmanager
def stream(chosen):
    _state.stream = chosen
    yield
    _state.stream = None


@contextlib.contextmanager
def graph(captured):
    _state.capturing = captured
    yield
    _state.capturing = None


def launch(task):
    """A task keeps the host's arguments that it was last launched with."""
    _state.group.task = task


def graph_task_group_begin(stream):
    group = _state.group = types.SimpleNamespace()
    _state.capturing.steps.append(lambda: group.task())


def graph_task_group_end(stream):
    group, _state.group = _state.group, None
    return group


def graph_task_update_begin(stream, handle):
    assert stream is current_stream() and stream is not _DEFAULT_STREAM
    _state.group = handle


def graph_task_update_end(stream):
    _state.group = None
