import re

import pytest

from boxforge.errors import BuildError
from boxforge.kernels import compiler


@pytest.mark.parametrize("sm", [87, 90, 110], ids=["Orin", "Hopper", "Thor"])
@pytest.mark.parametrize("file", sorted(path.name for path in compiler.FOLDER.glob("*.cu")))
def test_kernels_compile_with_no_warning_and_no_spill(file, sm):
    cubin, log = compiler.compile_file(file, sm, "--ptxas-options=-v", "--no-cache")
    assert cubin.startswith(b"\x7fELF")
    assert f"for 'sm_{sm}'" in log
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"}


def test_a_cubin_is_compiled_again_only_when_its_source_or_header_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "FOLDER", tmp_path)
    (tmp_path / "k.cu").write_text("#include <n.cuh>\n__global__ void k(int* out) { *out = N; }")
    (tmp_path / "n.cuh").write_text("#define N 1")
    first = compiler.cubin("k.cu", 87)
    with monkeypatch.context() as patch:
        patch.delattr(compiler, "compile_file")
        assert compiler.cubin("k.cu", 87) == first
    (tmp_path / "n.cuh").write_text("#define N 2")
    assert compiler.cubin("k.cu", 87) != first


def test_a_compiler_error_arrives_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "FOLDER", tmp_path)
    (tmp_path / "k.cu").write_text("__global__ void k() { undeclared(); }")
    with pytest.raises(BuildError, match=r'k.cu\(1\): error: identifier "undeclared"'):
        compiler.cubin("k.cu", 87)
