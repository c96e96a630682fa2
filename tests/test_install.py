"""Installed, we are the one name `nanorefer`."""

import shutil
import subprocess
import sys
import zipfile

from conftest import ROOT, copy_source

USER = """
import sys
sys.path.append({installed!r})
import model, data
from nanorefer import Explainer
from nanorefer.files import UserError
from nanorefer import score, train

train.main(["--encoder", {tiny!r}, "--max-steps", "1", "--eval-size", "2"])
score.main(["runs/toy", "--eval-size", "2", "--explainer", "loo"])
assert len(Explainer("runs/toy")("a dog", "a cat").words) == 4
try:
    Explainer("nowhere")
except UserError:
    assert model.MINE and not {{"refer", "runs", "files", "settings", "formats"}} & set(sys.modules)
    print("all is well")
"""


def test_a_wheel_works_beside_a_users_own_model_and_data(tiny, tmp_path):
    clone, work = tmp_path / "clone", tmp_path / "work"
    copy_source(clone)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=clone, check=True, capture_output=True)
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"nanorefer"}
        wheel.extractall(tmp_path / "installed")

    (work / "data").mkdir(parents=True)
    (work / "model.py").write_text("MINE = True")
    # With -S, no installed copy of ours is found first.
    libraries = [path for path in sys.path if path.endswith("-packages")]
    code = USER.format(installed=str(tmp_path / "installed"), tiny=tiny)
    code = code.replace("import model", f"sys.path += {libraries}\nimport model")
    done = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=work, capture_output=True, text=True
    )
    assert done.stdout.endswith("all is well\n"), done.stderr[-2000:]
