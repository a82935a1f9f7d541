"""That scripts/abi sees each kind of break. scripts/test runs it on the real headers."""

import shutil
import subprocess
import sys
from pathlib import Path

import carpool
from support import ROOT

CHANGES = {
    "carpool.h": [
        ("CARPOOL_XOR = 6,", "CARPOOL_XOR = 7, CARPOOL_ADDED = 8,"),
        ("carpool_buffer_alloc(uint64_t", "carpool_buffer_alloc(uint32_t"),
        ("} carpool_span;", "int added; } carpool_span;"),
        ("} carpool_engine_options;", "int last; } carpool_engine_options;"),
        ("double peer_timeout;", "double added, peer_timeout;"),
    ],
    "carpool-shmem/carpool_shmem/constants.h": [("SHMEM_CMP_LE 6", "SHMEM_CMP_LE 0")],
    "carpool-shmem/carpool_shmem/lists.h": [("X(A, int8_t, _int8)", "X(A, int16_t, _int8)")],
}


def test_losses_and_changes_fail_and_additions_pass(tmp_path):
    include = shutil.copytree(ROOT / "include", tmp_path / "include")
    for name, changes in CHANGES.items():
        text = (include / name).read_text()
        for old, new in changes:
            assert old in text
            text = text.replace(old, new)
        (include / name).write_text(text)
    baseline = tmp_path / "abi.txt"
    promised = (ROOT / "packaging" / "abi.txt").read_text()
    baseline.write_text(f"CARPOOL_1.0 carpool_removed: int (void)\n{promised}")
    libraries = Path(carpool.__file__).parent / "lib"
    options = [f"--include={include}", f"--baseline={baseline}", f"--libraries={libraries}"]
    result = subprocess.run(
        [sys.executable, ROOT / "scripts" / "abi", *options], capture_output=True, text=True
    )
    broken = {line.split()[1].rstrip(":") for line in result.stdout.splitlines()[:-1]}
    assert result.returncode == 1 and {"shmem_int8_put", "pshmem_ctx_int8_g"} < broken
    assert {name for name in broken if "_int8_" not in name} == {
        "CARPOOL_XOR",
        "SHMEM_CMP_LE",
        "carpool_buffer_alloc",
        "carpool_engine_options.encrypt",
        "carpool_engine_options.peer_timeout",
        "carpool_removed",
        "carpool_span",
    }
