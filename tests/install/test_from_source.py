"""The Python package, built from its source by pip into new environments."""

import os
import sys
import tarfile
from pathlib import Path

import nanobind
import pytest
from building import HERE, files_in, install, run

import nybble as nb

KNOWN_TO_CCACHE = [
    "-Cbuild-dir=build/wheel",
    "-Ccmake.define.NYBBLE_WERROR=ON",
    f"-Ccmake.define.nanobind_DIR={nanobind.cmake_dir()}",
]
USERS_PATH = os.pathsep.join(part for part in os.get_exec_path() if Path(part) != Path(sys.executable).parent)


def job_from(requirement, folder):
    python = install(folder, *KNOWN_TO_CCACHE, requirement, PATH=USERS_PATH)
    return run(python, "-I", HERE / "job.py", cwd=folder).split()[-1]


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    code = "import sys, scikit_build_core.build as backend; backend.build_sdist(sys.argv[1])"
    run(sys.executable, "-c", code, folder, cwd=source)
    return folder / f"nybble-{nb.__version__}.tar.gz"


def test_the_source_distribution_holds_the_repository_and_no_more(sdist, source):
    with tarfile.open(sdist) as archive:
        assert {name.split("/", 1)[1] for name in archive.getnames()} == {*files_in(source), "PKG-INFO"}


def test_the_source_distribution_does_the_job(sdist, tmp_path):
    assert job_from(sdist, tmp_path) == nb.instruction_set()


def test_a_git_url_does_the_job(source, tmp_path):
    assert job_from(f"nybble @ git+{source.as_uri()}", tmp_path) == nb.instruction_set()
