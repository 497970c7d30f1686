import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_lays_out_the_bundled_models_and_holds_no_weights(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("headway-*.whl"))) as wheel:
        assert not [name for name in wheel.namelist() if ".onnx" in name or "tokenizer.json" in name]
        wheel.extractall(tmp_path / "site")
    script = "from control_plane.triton import repository as r\n"
    script += "print(r.bundled_root(), *r.Repository.open(None).models())"
    listed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site", text=True).split()
    callers = ["embed", "rerank", "transcribe"]
    models = sorted(["chat", *callers, *(f"{model}_encoder" for model in callers)])
    assert listed == [str(tmp_path / "site/control_plane/bundled"), *models]
    for model in callers:
        assert (tmp_path / "site/model_repository" / model / "1/model.py").is_file()
