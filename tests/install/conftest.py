import shutil

import pytest
from building import ROOT, files_in, need, run


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The working tree, as a new repository outside the checkout."""
    need("git", "cmake", "ninja", "gcc", "g++")
    folder = tmp_path_factory.mktemp("source")
    for name in files_in(ROOT):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", *identity, "commit", "--no-verify", "--no-gpg-sign", "--message", "Copy", cwd=folder)
    return folder
