import importlib.util
import os

import pytest
from hypothesis import settings

import llama_plugin
import nybble as nb

pytest_plugins = ["model_fixtures"]

# No test reads or writes the user's cache of OpenCL programs, nor does a process that one starts.
os.environ["NYBBLE_OPENCL_CACHE"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A test that uses one of these needs a published model, llama.cpp's source or other quantizers, so it is slow.
SLOW_FIXTURES = {"from_hub", "smollm", "real_model", "llama_source", "built_plugin", "their_checkpoints"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Shares the cores among the processes that are about to start, which inherit these settings."""
    share = max(1, len(os.sched_getaffinity(0)) // len(specs))
    os.environ.setdefault("OMP_NUM_THREADS", str(share))  # torch and NumPy's BLAS both read it.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # A thread that spins would take another process's core.
    os.environ.setdefault("NYBBLE_NUM_THREADS", str(max(2, share)))  # With one, no test would meet the thread pool.


@pytest.fixture(scope="session")
def require():
    """require(condition, reason) skips a test that lacks an optional tool. In CI nothing is optional."""

    def check(condition, reason):
        if not condition:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)

    return check


@pytest.fixture(scope="session")
def needs(require):
    """needs(name) imports an optional package."""

    def load(name):
        require(importlib.util.find_spec(name), f"{name} is not installed")
        return importlib.import_module(name)

    return load


@pytest.fixture(scope="session")
def torch(needs):
    return needs("torch")


@pytest.fixture(scope="session")
def cuda():
    """`make test-cuda` runs these tests on the emulation, and `make gpu-check` on a GPU."""
    try:
        return nb.zeros(32, "q4_0").to("cuda").device
    except RuntimeError as error:
        (pytest.fail if os.environ.get("NYBBLE_TESTED_CUDA") else pytest.skip)(str(error))


@pytest.fixture(scope="session")
def opencl(require):
    require("opencl:0" in nb.devices(), "there is no OpenCL device; `make test-opencl` installs PoCL")
    return "opencl:0"


@pytest.fixture
def ascend():
    if "ascend:0" not in nb.devices():
        emulated = os.environ.get("NYBBLE_TESTED_CUDA") == "emulated"
        (pytest.fail if emulated else pytest.skip)("there is no NPU; `make test-ascend` runs these on a model")
    return "ascend:0"


@pytest.fixture(scope="session")
def llama_source(require):
    """The folder of the llama.cpp that the plug-in is tested with."""
    require((llama_plugin.SOURCE / "src").exists(), "`make test-llama-plugin` has not fetched llama.cpp's source")
    return llama_plugin.SOURCE


@pytest.fixture(scope="session")
def built_plugin(require):
    built = llama_plugin.PLUGIN.exists() and (llama_plugin.PROGRAMS / "llama-server").exists()
    require(built, "`make test-llama-plugin` has not built the plug-in and its llama.cpp")


@pytest.fixture(scope="session", params=["cuda", "opencl"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small_bench(monkeypatch):
    """Makes `nybble bench` run each operation once, on little data, and report a fixed time."""
    monkeypatch.setattr("nybble._cli.timing.ROTATION_BYTES", 1)
    monkeypatch.setattr("nybble._cli.timing.TABLE_ROWS", 100)
    monkeypatch.setattr("nybble._cli.timing.EXPERT_N", 16)
    monkeypatch.setattr("nybble._cli.timing.median_seconds", lambda work: (work(), 0.002)[1])


@pytest.fixture(autouse=True)
def _restore_thread_count():
    count = nb.get_num_threads()
    yield
    nb.set_num_threads(count)
