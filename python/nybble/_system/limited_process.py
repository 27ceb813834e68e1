"""Runs a script in a new interpreter, within limits on its processor time and its memory.

Only Linux can simply be told both limits. So a thread here looks at what the process has used, and ends it.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

_SECONDS_BETWEEN_LOOKS = 0.01
"""A process can fill about 100 MB in this time."""


class LimitedProcess(ExitStack):
    """The script first writes its process id. Then it reads a line of JSON and writes one, until its input ends.

    It finds the packages that this process finds. What it takes to start does not count, and leaving this ends it.
    """

    def __init__(self, script: Path, seconds: float, memory_bytes: int) -> None:
        super().__init__()
        self.seconds = seconds
        """The processor time that it may use in all. This can be raised at any time."""
        self._memory_bytes, self._has_filled_memory = memory_bytes, False
        with ExitStack() as stack:
            self._start(script, stack)
            self.push(stack.pop_all())

    def ask(self, question: object) -> Any:
        """Raises MemoryError or TimeoutError if the process has been ended."""
        assert self._child.stdin
        assert self._child.stdout
        with suppress(OSError):
            self._child.stdin.write(json.dumps(question, default=str).encode() + b"\n")
            self._child.stdin.flush()
        if not (line := self._child.stdout.readline()).endswith(b"\n"):
            raise MemoryError if self._has_filled_memory else TimeoutError
        return json.loads(line)

    def _start(self, script: Path, stack: ExitStack) -> None:
        # Away from the terminal, it never gets the signals that stop a program. This process answers those.
        self._child = subprocess.Popen(
            [sys.executable, "-S", "-W", "ignore", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        stack.callback(self._end)
        assert self._child.stdout
        if not (pid := self._child.stdout.readline().strip()).isdigit():
            raise RuntimeError(f"{sys.executable} could not run {script}")
        process = psutil.Process(int(pid))  # On Windows, the child may be a launcher that has started the interpreter.
        memory = process.memory_info()
        if sys.platform == "linux":
            bounds = (memory.vms + self._memory_bytes, *process.rlimit(psutil.RLIMIT_AS))
            least = min(bound for bound in bounds if bound != psutil.RLIM_INFINITY)
            process.rlimit(psutil.RLIMIT_AS, (least, least))
        done = threading.Event()
        arguments = process, _seconds_used(process), memory.rss + self._memory_bytes, done
        (watcher := threading.Thread(target=self._watch, args=arguments, daemon=True)).start()
        stack.callback(watcher.join)
        stack.callback(done.set)

    def _watch(self, process: psutil.Process, first_seconds: float, most_bytes: int, done: threading.Event) -> None:
        with suppress(psutil.Error):  # It has ended.
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                self._has_filled_memory = process.memory_info().rss > most_bytes
                if self._has_filled_memory or _seconds_used(process) - first_seconds > self.seconds:
                    process.kill()
                    return

    def _end(self) -> None:
        with suppress(OSError), self._child:  # Closing its input fails if some of that is unread.
            self._child.kill()


def _seconds_used(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system
