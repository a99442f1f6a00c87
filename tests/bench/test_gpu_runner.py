"""`.ci/gpu`, in a folder of its own, with shell scripts in place of Python and NVIDIA's tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CLEAN = 'echo "========= COMPUTE-SANITIZER"; echo "========= ERROR SUMMARY: 0 errors"'


@pytest.fixture
def box(tmp_path):
    for folder in ".ci", "bin", "wheels", "fastenc":
        (tmp_path / folder).mkdir()
    shutil.copy(ROOT / ".ci/gpu", tmp_path / ".ci")
    (tmp_path / "wheels/a.whl").touch()

    def tool(name, body=""):
        build = 'case "$*" in *build_ext*) touch fastenc/_native.so;; esac'
        (tmp_path / "bin" / name).write_text(
            f'#!/bin/sh\necho "{name} $*" >>{tmp_path}/calls\n{build}\n{body}\n'
        )
        (tmp_path / "bin" / name).chmod(0o755)

    def run(stage, *arguments):
        (tmp_path / "calls").write_text("")
        command = sys.executable, ".ci/gpu", stage, "--wheels=wheels", "--out=out", *arguments
        env = os.environ | {"PATH": f"{tmp_path}/bin:{os.defpath}"}
        status = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True).returncode
        return status, (tmp_path / "calls").read_text()

    tool("nvidia-smi")
    tool("python3")
    tool("compute-sanitizer", CLEAN)
    return SimpleNamespace(tool=tool, run=run, out=tmp_path / "out")


def test_all_runs_every_stage_and_builds_once_offline(box):
    status, calls = box.run("all")
    assert status == 0
    assert calls.count("build_ext") == calls.count("pip install --quiet --no-index") == 1
    wanted = (
        "bench.fused",
        "fastenc verify",
        "--stage test",
        "--tool memcheck",
        "--tool racecheck",
        "=none",
        "=headline",
    )
    places = [calls.index(text) for text in wanted]
    assert places == sorted(places)
    assert (box.out / "status.txt").read_text().count(": passed") == 7


def test_a_stage_alone_builds_first_and_takes_arguments(box):
    status, calls = box.run("sweep", "--", "-k", "tile")
    assert status == 0
    assert calls.index("build_ext") < calls.index("bench.sweep")
    assert calls.endswith(" -k tile\n")


@pytest.mark.parametrize(
    ("tool", "body"), [("nvidia-smi", "exit 9"), ("python3", 'case "$*" in *torch.cuda*) exit 1;; esac')]
)
def test_it_fails_without_a_gpu(box, tool, body):
    box.tool(tool, body)
    status, calls = box.run("all")
    assert status == 1
    assert "-m pytest" not in calls


def test_a_fallback_fails_the_run_but_later_stages_go_on(box):
    box.tool("python3", 'case "$*" in *bench.fused*) echo Fell back; exit 1;; esac')
    assert box.run("all")[0] == 1
    assert "check: FAILED\ntest: passed" in (box.out / "status.txt").read_text()
    assert "Fell back" in (box.out / "log.txt").read_text()


@pytest.mark.parametrize(("printed", "expected"), [("so far", 75), ("FAILED tests/a.py::test_b", 1)])
def test_a_stage_that_hangs_is_ended_and_keeps_its_output(box, printed, expected):
    box.tool("python3", f'case "$*" in *"-m pytest"*) trap "" INT; echo {printed}; sleep 600;; esac')
    assert box.run("test", "--limit=3")[0] == expected
    assert f"\n{printed}\n" in (box.out / "log.txt").read_text()


def test_all_repeats_an_unfinished_stage(box):
    box.tool("python3", 'case "$*" in *=headline*) [ -e again ] || { touch again; exit 75; };; esac')
    status, calls = box.run("all")
    assert (status, calls.count("=headline")) == (0, 2)


@pytest.mark.parametrize("body", [f'echo "..========= Invalid __global__ write"; {CLEAN}', "echo no summary"])
def test_a_sanitizer_finding_fails_and_voids_that_stage(box, body):
    box.out.mkdir()
    (box.out / "passed.txt").write_text("test 1 a\nmemcheck 1 a\n")
    box.tool("compute-sanitizer", body)
    assert box.run("memcheck")[0] == 1
    assert (box.out / "passed.txt").read_text() == "test 1 a\n"


def test_resuming_runs_only_what_has_not_passed(tmp_path):
    (tmp_path / "test_a.py").write_text(
        "import os\n"
        "def test_good(): open('runs', 'a').write('g')\n"
        "def test_bad(): open('runs', 'a').write('b'); assert os.path.exists('mended')\n"
    )
    command = sys.executable, "-m", "pytest", "-p", "bench.resume", "--passed=passed.txt"
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    statuses = []
    for _ in range(3):
        statuses.append(subprocess.run(command, cwd=tmp_path, env=env, capture_output=True).returncode)
        (tmp_path / "mended").touch()
    assert statuses == [1, 0, 0]
    assert (tmp_path / "runs").read_text() == "gbb"


def test_no_pull_request_reaches_the_self_hosted_runner():
    workflows = [path.read_text() for path in ROOT.glob(".github/workflows/*")]
    (text,) = [text for text in workflows if "self-hosted" in text]
    assert set(yaml.load(text, yaml.BaseLoader)["on"]) == {"push", "workflow_dispatch"}
