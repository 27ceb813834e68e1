import shutil

import pytest
from building import ROOT, files_in, need, run


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The working tree, as a new repository outside the checkout, with what building and converting leave behind."""
    need("git", "cmake", "ninja", "gcc", "g++")
    folder = tmp_path_factory.mktemp("source")
    for name in files_in(ROOT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *identity, "commit", "--no-verify", "--no-gpg-sign", "--message", "Copy", cwd=folder)
    for name in ("build/demo.gguf", "model.gguf", "dist/old.whl", "python/nybble/__pycache__/_ops.cpython-311.pyc"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder
