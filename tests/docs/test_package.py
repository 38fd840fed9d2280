import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import rewardsmith

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_file_of_the_package_and_the_licence(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    held = set(zipfile.ZipFile(*tmp_path.glob("*.whl")).namelist())
    files = [path for path in ROOT.glob("src/**/*.*") if path.suffix != ".pyc"]
    assert {path.relative_to(ROOT / "src").as_posix() for path in files} <= held
    assert "rewardsmith/py.typed" in held
    assert any(name.endswith("licenses/LICENSE") for name in held)


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(rewardsmith.InputError, match=r"pip install 'rewardsmith\[ray\]'"):
        rewardsmith.reward_train(data="pairs.jsonl", model="any", out=tmp_path, ray="auto")
