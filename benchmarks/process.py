"""Controls what one runner leaves behind in the process for the next: heap and busy threads."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import threading
import time
import warnings

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from malloc.h
LONGEST_WAIT_SECONDS = 0.1  # OMP_WAIT_POLICY=active spins for minutes


def keep_heap() -> None:
    """Stops malloc from returning memory to Linux, so that a new output takes no page faults."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    # Arenas other than the first map large blocks whatever the limit on mappings is.
    settings = {M_TRIM_THRESHOLD: -1, M_MMAP_MAX: 0, M_ARENA_MAX: 1}
    if not mallopt or not all(mallopt(*setting) for setting in settings.items()):
        raise SystemExit("--keep-heap needs glibc's malloc")


def silence() -> None:
    """Keeps the exporter and the compilers from burying the table."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def another_thread_runs() -> bool:
    for thread in os.listdir("/proc/self/task"):
        if int(thread) == threading.get_native_id():
            continue
        # The thread may have ended since it was listed.
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
            if stat.read().rpartition(b") ")[2].startswith(b"R"):
                return True
    return False


def wait_for_idle_threads() -> None:
    """Waits until every pool has stopped spinning, which takes cores from the next runner."""
    deadline = time.perf_counter() + LONGEST_WAIT_SECONDS
    while another_thread_runs() and time.perf_counter() < deadline:
        os.sched_yield()
