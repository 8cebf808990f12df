"""A full disk, a cache that cannot be written, a second process, Ctrl-C: no good file is lost."""

import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from boxforge import Detector
from boxforge.errors import UnavailableError
from boxforge.files import replacing_together, write_atomically
from boxforge.runtime.backends.cpu_cache import ModelBytes
from tests import stops
from tests.cli.run import BOXFORGE, boxforge_after, run, run_on_a_full_disk
from tests.models import TINY_CFG, spotted, write_probes, write_spot_detector


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def work(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny, "model.onnx")
    write_probes(tmp_path / "photos", 40)
    for name in ("raw.onnx", "rows.jsonl"):
        Path(name).write_text("an earlier one")
    return tmp_path


@pytest.mark.parametrize(
    ("command", "output"),
    [
        ("export model.onnx --raw -o raw.onnx", "raw.onnx"),
        ("detect model.onnx photos -o rows.jsonl", "rows.jsonl"),
        ("detect model.onnx photos --save .", "0.png"),
    ],
)
def test_a_full_disk_names_the_file_and_changes_nothing(work, command, output):
    before = contents(work)
    result = run_on_a_full_disk(*command.split())
    assert result.stderr.splitlines()[-1].endswith(f"File too large: '{output}'")
    assert (result.returncode, contents(work)) == (1, before)


@pytest.fixture
def calibrating(work, monkeypatch):
    """Starts `calibrate`, after running a statement in its process."""
    (work / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(work / "temporary"))
    return lambda before="pass": subprocess.Popen(
        [*boxforge_after(before), "calibrate", "model.onnx", "--images", "photos"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("after", ["Reading", "Gathering", "Choosing"])
def test_a_calibration_that_is_stopped_leaves_no_trace(work, calibrating, stop, after):
    before = contents(work)
    with calibrating() as child:
        next(line for line in child.stderr if line.startswith(after))
        time.sleep(0.01)
        child.send_signal(stop)
        assert "Traceback" not in child.stderr.read()
    assert (child.returncode, contents(work)) == (130, before)


@pytest.mark.parametrize("moment", stops.MOMENTS, ids=lambda moment: moment.__name__)
def test_a_stop_at_an_awkward_moment_is_as_clean(work, calibrating, moment):
    before = contents(work)
    with calibrating(f"from tests import stops; stops.{moment.__name__}()") as child:
        assert not re.search("Traceback|Error", child.stderr.read())
    assert (child.returncode, contents(work)) == (130, before)


def test_an_interrupt_between_an_engines_two_files_still_leaves_a_pair(tmp_path, monkeypatch):
    paths, replace = [tmp_path / "a.engine", tmp_path / "a.engine.json"], Path.replace

    def interrupted(draft, path):
        replace(draft, path)
        raise KeyboardInterrupt

    def write():
        with replacing_together(*paths) as drafts:
            for draft in drafts:
                draft.write_text("new")

    monkeypatch.setattr(Path, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write()
    assert contents(tmp_path) == dict.fromkeys(paths, b"new")


@pytest.mark.usefixtures("_tensorrt")
def test_two_processes_build_one_engine_once(spots, tmp_path, monkeypatch):
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    command = [*BOXFORGE, "build", spots, "--sm", "89"]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(child.communicate()[0].split()[0] for child in children) == ["Already", "Cached"]
    assert len(list(tmp_path.rglob("*.engine"))) == 1


@pytest.mark.usefixtures("_tensorrt", "gpu")
def test_without_a_cache_an_engine_runs_and_a_build_says_why_not(spots, tmp_path, monkeypatch):
    run("build", spots, "-o", engine := tmp_path / "a.engine")
    monkeypatch.setenv("BOXFORGE_CACHE", str(engine))  # a file, so even root cannot write in it
    with Detector(engine) as detector:
        assert detector(spotted((0, 0, 0, 255))).names == ["red"]
    with pytest.raises(UnavailableError, match="Set BOXFORGE_CACHE"):
        Detector(spots, backend="tensorrt")


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        (TINY_CFG.replace("filters=8", "filters=16000000"), "its output would be"),
        (TINY_CFG.replace("size=3", "size=9999"), "calls for"),
        (TINY_CFG + "[dropout]\n" * 5000, "more than 4096 sections"),
        (TINY_CFG + "#" * 5_000_000, "more than 4,194,304 bytes"),
    ],
    ids=["layer", "weights", "sections", "bytes"],
)
def test_a_cfg_past_a_limit_is_refused_under_a_cap_on_memory(tiny_weights, tmp_path, cfg, message):
    (tmp_path / "vast.cfg").write_text(cfg)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + (200 << 20), limits[1]))
    try:
        given = ["--cfg", tmp_path / "vast.cfg", "-o", tmp_path / "m.onnx"]
        assert message in run("export", tiny_weights, *given, status=1).err
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino"])
def test_a_model_replaced_as_it_opens_does_not_poison_the_cache(tmp_path, monkeypatch, name):
    monkeypatch.setenv("BOXFORGE_CACHE", str(tmp_path))
    first, second = (write_spot_detector(tmp_path / f"{g}.onnx", gain=g) for g in (1, 0.7))
    read = ModelBytes.read(first)
    second.replace(first)
    with pytest.MonkeyPatch.context() as racing:
        racing.setattr(ModelBytes, "read", lambda path: read)
        Detector(first, backend=name)
    first.write_bytes(read.content)
    found = Detector(first, backend=name, precision="fp32")(spotted((0, 0, 0, 255)))
    assert found.scores == pytest.approx([1])


def test_a_private_output_stays_private(tmp_path):
    (path := tmp_path / "rows.jsonl").touch(0o600)
    write_atomically(path, b"new")
    assert path.stat().st_mode & 0o777 == 0o600
