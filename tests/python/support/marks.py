import sys

import pytest

only_on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it is about Linux")
only_on_windows = pytest.mark.skipif(sys.platform != "win32", reason="it is about Windows")
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX's links, pipes or signals")


def slow_except(quick, cases):
    """The cases of a parametrized test, marked as slow but for those that have the value `quick`."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    assert any(quick in row for row in rows)
    return [pytest.param(*row, marks=() if quick in row else pytest.mark.slow) for row in rows]
