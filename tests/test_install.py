"""As a user gets it: into a new environment outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from boxforge import __version__
from tests.test_released import FOLDER

ROOT = Path(__file__).parents[1]


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    uv("build", "--wheel", ROOT, "--out-dir", folder := tmp_path_factory.mktemp("wheel"))
    return next(folder.glob("*.whl"))


def test_the_wheel_has_the_kernels_and_the_page_and_no_tests(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    others = {
        path
        for path in (ROOT / "boxforge").rglob("*.*")
        if path.suffix in (".cu", ".cuh", ".html", ".typed")
    }
    assert len(others) >= 8
    assert {path.relative_to(ROOT).as_posix() for path in others} <= names
    assert {name.split("/")[0].split("-")[0] for name in names} == {"boxforge"}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_base_install_detects_and_benchmarks(request, source, tmp_path):
    if source == "git" and not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git checkout")
    uv("venv", "--python", sys.executable, tmp_path / "env")
    origin = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    uv("pip", "install", "--python", tmp_path / "env", origin)
    assert not list((tmp_path / "env").glob("lib/*/site-packages/torch"))

    def boxforge(*arguments):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [tmp_path / "env/bin/boxforge", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=clean, capture_output=True, text=True)

    model = FOLDER / "format1-yolo.onnx"
    found = boxforge("detect", model, FOLDER / "picture.png", "--json", "--save", "drawn")
    assert json.loads(found.stdout)["detections"]
    assert (tmp_path / "drawn/picture.png").exists()
    assert json.loads(boxforge("bench", model, "--runs", "5", "--json").stdout)["fps"] > 0
    assert boxforge("doctor").returncode == 0
    for command, extra in [("export", "export"), ("serve", "serve")]:
        assert f"pip install '.[{extra}]'" in boxforge(command, model).stderr


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pip 22 needs distutils")
def test_jetpacks_pip_installs_it_beside_the_systems_old_packages(tmp_path):
    """That pip does not keep the packages of the system's Python out of a build."""
    library = Path(sysconfig.get_path("stdlib"))
    system, own_library = tmp_path / "usr/bin/python3", tmp_path / "usr/lib" / library.name
    system.parent.mkdir(parents=True)
    own_library.mkdir(parents=True)
    shutil.copy(Path(sys.executable).resolve(), system)
    for entry in library.iterdir():
        if entry.name != "site-packages":
            (own_library / entry.name).symlink_to(entry)
    ubuntus = ["pip==22.0.2", "packaging==21.3", "setuptools==59.6.0"]
    uv("pip", "install", "--python", system, "--target", own_library / "site-packages", *ubuntus)

    def output(*command):
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        return subprocess.check_output(command, cwd=tmp_path, env=clean, text=True)

    output(system, "-m", "venv", "--system-site-packages", "--without-pip", "env")
    python = tmp_path / "env/bin/python"
    assert output(python, "-m", "pip", "--version").startswith("pip 22.0.2")
    output(python, "-m", "pip", "install", "--no-deps", f"{ROOT}[jetson]")
    assert (
        output(python, "-c", "import boxforge; print(boxforge.__version__)") == f"{__version__}\n"
    )
