"""Answering the command's requests.

This process only imports PyTorch, which is slow. Each kernel is loaded in a fork of it, so that a
fresh process after a failure costs little.
"""

from __future__ import annotations

import errno
import json
import os
import resource
import traceback
import warnings
from typing import BinaryIO, NoReturn

from .function import UsageError
from .kernel import Kernel, Message

_CHANNEL_DESCRIPTOR = 3
_SHOWN_FRAMES = 3


def _send(reply: Message) -> None:
    # The first newline ends any line that a crash cut short.
    with open(_CHANNEL_DESCRIPTOR, "wb", closefd=False) as channel:
        channel.write(
            b"\n" + json.dumps(reply, ensure_ascii=False).encode(errors="replace") + b"\n"
        )


def _is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    phrases = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def _failure(error: BaseException) -> Message:
    if isinstance(error, UsageError):
        return {"status": "failed", "message": str(error)}
    lines = [f"the kernel raised {type(error).__name__}" + (f": {error}" if str(error) else "")]
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(("<lastbit>", "<frozen"))]
    for frame in own[-_SHOWN_FRAMES:]:
        lines.append(f"at {frame.filename}:{frame.lineno}, in {frame.name}: {frame.line}")
    status = "no-memory" if _is_out_of_memory(error) else "failed"
    return {"status": status, "message": "\n".join(lines)}


def _answer(kernel: Kernel, request: Message) -> Message:
    try:
        return kernel.call(request)
    except NotImplementedError as reason:
        message = f"the kernel declined: {str(reason) or 'NotImplementedError'}"
        return {"status": "skipped", "message": message}


def _serve_kernel(load: Message, channel: BinaryIO) -> NoReturn:
    try:
        kernel = Kernel(load["spec"], load["device"])
        _send(kernel.describe())
        for request in map(json.loads, channel):
            if request["request"] == "unload":
                break
            _send(_answer(kernel, request))
    except BaseException as error:  # sys.exit too.
        _send(_failure(error))
    finally:
        os._exit(0)


def serve(channel: BinaryIO) -> None:
    os.set_inheritable(_CHANNEL_DESCRIPTOR, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A kernel may crash hundreds of times.
    for line in channel:
        request = json.loads(line)
        if request["request"] != "load":
            continue  # It was meant for a fork that has died.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of forking beside NumPy's idle threads.
            child = os.fork()
        if child == 0:
            _serve_kernel(request, channel)
        _send({"status": "ended", "wait_status": os.waitpid(child, 0)[1]})
