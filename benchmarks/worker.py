"""A process that makes calls for another, which outlasts their crashes and hangs."""

from __future__ import annotations

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

LONGEST_CALL_SECONDS = 120


class Failure(NamedTuple):
    """Stands for the result of a call that raised, crashed or hung."""

    text: str


def is_gpu_usable() -> bool:
    """After a fault in a kernel, every later CUDA call of the process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def serve(connection: Connection, set_up: Callable[[], None]) -> None:
    """Answers each request with its result, and with whether this process can take another."""
    set_up()
    while True:
        try:
            function, arguments = connection.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
        except Exception:
            result = Failure(traceback.format_exc())
        connection.send((result, is_gpu_usable()))


class Worker:
    """Starts a process at its first call, and another after a call that left it unusable."""

    def __init__(self, set_up: Callable[[], None]) -> None:
        self._set_up = set_up
        self._process: multiprocessing.process.BaseProcess | None = None

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._connection, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, self._set_up), daemon=True)
        process.start()
        self._process = process
        theirs.close()

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Gives what the function returns in the process, or a Failure."""
        if self._process is None:
            self._start()
        result, is_usable = Failure(f"There was no result in {LONGEST_CALL_SECONDS} s"), False
        try:
            self._connection.send((function, arguments))
            if self._connection.poll(LONGEST_CALL_SECONDS):
                result, is_usable = self._connection.recv()
        except (EOFError, OSError):
            result = Failure("The process crashed")
        if not is_usable:
            self.stop()
        return result

    def stop(self) -> None:
        """Ends the process, which frees its share of the GPU."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            process.join()
