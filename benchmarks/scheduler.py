"""Runs jobs side by side, and pauses all the others while one of them is timed.

Most of a benchmark's time goes into compiling, which needs a core but hardly the GPU.
"""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any

from jaxconv._bench import turns

Job = Callable[[], Iterable[Any]]

_RESULT = "result"
_MOST_PAUSES, _SECONDS_BETWEEN_PAUSES = 100, 0.02
_PATIENCE_STEP, _MOST_PATIENCE = 0.06, 2  # seconds


def _work(job: Job, pipe: Connection) -> None:
    os.setpgrp()  # so that a compiler's processes pause too
    turns.connect(pipe)
    try:
        for result in job():
            pipe.send((_RESULT, result))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # Unloading the libraries would take seconds, perhaps of a turn.


def _signal(processes: Iterable[Any], number: signal.Signals) -> None:
    for process in processes:
        try:
            os.killpg(process.pid, number)
        except ProcessLookupError:  # It has no group yet, or has just ended.
            with contextlib.suppress(ProcessLookupError):
                os.kill(process.pid, number)


def _pause(processes: list[Any], is_quiet: Callable[[], bool]) -> None:
    """A process may be stopped with work on the GPU, which then takes half of the GPU's time.

    Some of that work waits for its process to go on, and some only takes long.
    """
    for attempt in range(_MOST_PAUSES):
        _signal(processes, signal.SIGSTOP)
        deadline = time.monotonic() + min(_PATIENCE_STEP * attempt**2, _MOST_PATIENCE)
        while not (quiet := is_quiet()) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_PAUSES)
        if quiet:
            return
        _signal(processes, signal.SIGCONT)
        time.sleep(_SECONDS_BETWEEN_PAUSES)
    raise TimeoutError(f"the GPU was still busy after pausing the other jobs {_MOST_PAUSES} times")


def side_by_side(
    jobs: Mapping[str, Job],
    at_once: int,
    is_quiet: Callable[[], bool] = lambda: True,
    share_of: Callable[[str], float] = lambda name: 0,
) -> Iterator[tuple[str, Any]]:
    """Each job's name with what it yields, in a new process. A failure is a `ChildProcessError`.

    A job starts once its share of the GPU's memory, at most 1, is free.
    """
    context, waiting = multiprocessing.get_context("spawn"), list(jobs)
    running: dict[Any, Any] = {}
    last: list[Any] = []  # those of `running` that wait in `go_last`
    pipe: Any
    timed = None

    def next_job() -> str | None:
        busy = [process.name for pipe, process in running.items() if pipe not in last]
        free = 1 - sum(map(share_of, busy))
        fitting = (name for name in waiting if share_of(name) <= free)
        return next(fitting, None) if len(busy) < at_once and not timed else None

    try:
        while waiting or running:
            while name := next_job():
                waiting.remove(name)
                pipe, theirs = context.Pipe()
                running[pipe] = context.Process(target=_work, args=(jobs[name], theirs), name=name)
                running[pipe].start()
                theirs.close()
            if len(last) == len(running):
                with contextlib.suppress(BrokenPipeError):  # Its end is reported below.
                    last.pop(0).send(None)
            if not (timed or wait(list(running), 0)):  # One pause serves all that want a turn.
                _signal(running.values(), signal.SIGCONT)
            pipe = timed or wait(list(running))[0]
            process, others = running[pipe], [p for key, p in running.items() if key is not pipe]
            _signal([process], signal.SIGCONT)
            try:
                kind, result = pipe.recv()
            except (EOFError, OSError):
                running.pop(pipe).join()
                last = [other for other in last if other is not pipe]
                kind = turns.GIVE_BACK
                if process.exitcode:
                    yield process.name, ChildProcessError(f"it ended with code {process.exitcode}")
            if kind == turns.TAKE:
                _pause(others, is_quiet)
                (timed := pipe).send(None)
            elif kind == turns.GIVE_BACK:
                timed = None
            elif kind == turns.GO_LAST:
                last.append(pipe)
            else:
                yield process.name, result
    finally:
        _signal(running.values(), signal.SIGKILL)
