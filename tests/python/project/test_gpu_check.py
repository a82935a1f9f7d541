"""A rehearsal of scripts/gpu-check. Its test steps run elsewhere in this suite."""

import re
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.slow


def check(doubles, report, *arguments, **options):
    script = ROOT / "tests" / "gpu" / "check.py"
    command = [sys.executable, script, "--bundle", doubles.parent, "--report", report, *arguments]
    status = subprocess.run(command, **options).returncode
    return status, report.read_text()


def test_the_questions_and_benchmarks_run_on_the_double(doubles, tmp_path):
    status, report = check(doubles, tmp_path / "report", "--rehearse", "questions", "bench")
    assert status == 0, report
    assert "a rehearsal" in report.splitlines()[0]
    answers = re.findall(r"\? (yes|no)", report)
    assert answers == ["yes", "no", "yes", "yes"] and "sealed: yes" in report
    for words in "256 MiB: create", "stream waits:", "the driver's calls", "read, then copy":
        assert words in report


def test_it_goes_on_past_failures(doubles, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, report = check(doubles, tmp_path / "report", "--rehearse", "questions", "bench")
    assert status == 1 and re.findall(r"\| (\w+) \| FAILED", report) == ["questions", "bench"]
