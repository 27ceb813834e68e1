"""What a command meets of the system: its shell and streams, the signals that stop it, and the processor's name."""

import errno
import io
import os
import platform
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

if sys.platform == "win32":
    import winreg

    STOP_SIGNALS = (signal.SIGTERM, signal.SIGBREAK)
else:
    STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)

_ENDED_BY_CTRL_C = 0xC000013A - (1 << 32)
"""Windows' STATUS_CONTROL_C_EXIT, as the signed number that an exit takes."""


def die_of(stop: signal.Signals) -> None:
    """Ends the process at once, in the way that tells a shell why."""
    if sys.platform == "win32":
        os._exit(_ENDED_BY_CTRL_C)
    else:
        signal.signal(stop, signal.SIG_DFL)
        signal.raise_signal(stop)


def prepare_streams() -> None:
    """Lets any text be printed. Windows would write to a pipe or a file in a code page, which has few characters."""
    encoding = "utf-8" if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING") else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def is_closed_pipe(error: Exception) -> bool:
    """Whether an error came because the output's reader has gone. Windows calls that an invalid argument."""
    if sys.platform == "win32" and isinstance(error, OSError) and (error.errno, error.filename) == (errno.EINVAL, None):
        try:
            print(flush=True)
        except OSError:
            return True
    return isinstance(error, BrokenPipeError)


def shell_words(words: Iterable[str]) -> str:
    """Part of a command for the user to type. Only double quotes serve in both of Windows' shells."""
    if sys.platform == "win32":
        return " ".join(word if re.fullmatch(r"[\w:./\\-]+", word) else f'"{word}"' for word in words)
    else:
        return shlex.join(words)


def processor() -> str:
    """The name of the processor's model, or else that of its architecture."""
    name = ""
    with suppress(OSError):
        if sys.platform == "win32":
            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                name = winreg.QueryValueEx(key, "ProcessorNameString")[0]
        elif sys.platform == "darwin":
            name = _output_of("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string")
        elif named := re.search(r"^ *Model name: *(\w.*)", _output_of("lscpu"), re.MULTILINE):
            name = named[1]
    return name.strip() or platform.machine()


def _output_of(*command: str) -> str:
    in_english = {**os.environ, "LC_ALL": "C"}
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=in_english, check=False).stdout
