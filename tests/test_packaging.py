import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def unpack_a_wheel(tmp_path, **variables):
    """It is built from a copy, since a build replaces the libraries that other tests have loaded."""
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "*.so", "*-results", "*.data", "tests"))
    shutil.copy(ROOT / ".gitignore", source)
    (source / "model_repository/chat/1/model.onnx").touch()
    command = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source]
    subprocess.run(command, check=True, env=os.environ | variables)
    with zipfile.ZipFile(path := next(tmp_path.glob("headway-*.whl"))) as wheel:
        assert not [name for name in wheel.namelist() if ".onnx" in name or "tokenizer.json" in name]
        wheel.extractall(tmp_path / "site")
    script = "from control_plane.triton.server.diagnosis import _native_step; print(_native_step())"
    return path.name, subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path / "site", text=True
    )


def test_without_a_compiler_the_install_succeeds_and_the_doctor_says_what_is_lost(tmp_path):
    name, diagnosis = unpack_a_wheel(tmp_path, CC="no-such-compiler")
    assert name.endswith("-any.whl") and "half the speed" in diagnosis and "install a C compiler" in diagnosis


def test_a_wheel_has_the_native_step_and_the_bundled_models_and_no_weights(tmp_path):
    name, diagnosis = unpack_a_wheel(tmp_path, CFLAGS="-O0")
    assert "-py3-none-linux_" in name and "kernels for this CPU" in diagnosis
    script = "from control_plane.triton import repository as r\n"
    script += "print(r.bundled_root(), *r.Repository.open(None).models())"
    listed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True).split()
    callers = ["embed", "rerank", "transcribe"]
    models = sorted(["chat", *callers, *(f"{model}_encoder" for model in callers)])
    assert listed == [str(tmp_path / "site/control_plane/bundled"), *models]
    for model in callers:
        assert (tmp_path / "site/model_repository" / model / "1/model.py").is_file()
