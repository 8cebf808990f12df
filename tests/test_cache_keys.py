"""A cached engine or graph is never reused after the code that made it has changed."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import boxforge


@pytest.fixture
def copy(tmp_path):
    skipped = shutil.ignore_patterns("__pycache__")
    return Path(shutil.copytree(boxforge.__path__[0], tmp_path / "boxforge", ignore=skipped))


def key(package):
    program = "from boxforge.files import code_digest; print(code_digest('a-library'))"
    return subprocess.check_output([sys.executable, "-c", program], cwd=package.parent)


@pytest.mark.parametrize("name", ["runtime/options.py", "spec.py", "kernels/nms.cu"])
def test_a_change_to_any_source_file_changes_the_key(copy, name):
    before = key(copy)
    assert key(copy) == before
    (copy / name).write_text((copy / name).read_text() + "\n")
    assert key(copy) != before


def test_code_in_a_folder_that_has_moved_still_counts(copy):
    moved = (copy / "graph").rename(copy / "passes")
    before = key(copy)
    (moved / "fold.py").write_text("")
    assert key(copy) != before


def test_an_upgraded_library_changes_the_key(copy):
    (installed := copy.with_name("a_library-1.dist-info")).mkdir()
    (installed / "METADATA").write_text("Name: a-library\nVersion: 1\n")
    before = key(copy)
    (installed / "METADATA").write_text("Name: a-library\nVersion: 2\n")
    assert key(copy) != before
