"""The command."""

import subprocess
import sys
from pathlib import Path

import pytest

import carpool
from support import MIB, Daemon, command, listing, used


def test_load_list_and_remove(tmp_path):
    (tmp_path / "file").write_bytes(bytes(MIB))
    assert 'loaded "a" on host: 1 MiB' in command("load", "a", tmp_path / "file", "--mode", "644")
    assert "already loaded" in command("load", "--device=cpu", "a", tmp_path / "file")
    assert "version 2" in command("load", "a", tmp_path / "file", "--replace")
    command("load", "--", "-b", tmp_path / "file")
    with carpool.open("a"):
        fields = ["name", "device", "size", "version", "attached"]
        assert [[row[name] for name in fields] for row in listing("ls")] == [
            ["-b", "host", MIB, 1, 0],
            ["a", "host", MIB, 2, 1],
        ]
        assert command("ls").splitlines()[2].split()[:6] == ["a", "host", "1", "MiB", "2", "1"]
    host = listing("devices")[0]
    assert [host[name] for name in ("name", "capacity", "used")] == ["host", 1024 * MIB, 2 * MIB]
    complaints = command("rm", "x", "a", "y", "--", "-b", status=1).splitlines()
    assert ['"x"' in complaints[0], '"y"' in complaints[1], listing("ls")] == [True, True, []]


def test_ps_has_the_promised_fields_and_leaves_itself_out():
    assert listing("ps") == []
    with carpool.alloc(MIB):
        (row,) = listing("ps")
        assert row.keys() >= {"pid", "job", "priority", "resident", "asleep", "preemptions"}
        assert "1 MiB" in command("ps")


def test_wide_names_line_up():
    for name in ("模型", "abcd"):
        carpool.publish(name, {}).close()
    assert [line.index("host") for line in command("ls").splitlines()[1:]] == [6, 4]


@pytest.mark.parametrize(
    ("size", "expected"), [("512M", 512 * MIB), ("1.5GiB", 1536 * MIB), ("0", 0)]
)
def test_the_pool_has_the_size_asked_for(daemon, size, expected):
    daemon.end()
    sized = Daemon("--pool", f"host={size}")
    assert listing("devices")[0]["capacity"] == expected
    sized.end()


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "Usage"),
        (["lod"], 2, 'no command "lod"'),
        (["load", "a"], 2, "needs more"),
        (["ls", "a"], 2, 'does not expect "a"'),
        (["ls", "--jsno"], 2, "no option --jsno"),
        (["ls", "-l"], 2, "no option -l"),
        (["ls", "--force"], 2, "no option --force"),
        (["rm", "a", "--device"], 2, "needs a value"),
        (["load", "a", "/absent"], 1, "/absent: No such file"),
        (["load", "a", "b", "--mode", "rw"], 1, "not a mode"),
        (["load", "a", "b", "--device", "tpu"], 1, 'no device "tpu"'),
        (["daemon", "--pool", "4G"], 1, "DEVICE=SIZE"),
        (["daemon", "--pool", "host=4X"], 1, "not a size"),
        (["daemon", "--pool", "host=900P"], 1, "larger than host"),
        (["daemon", "--socket", ",memory=1G"], 1, "path must have"),
        (["daemon", "--socket", "s,priority=1"], 1, "max-priority=P"),
        (["daemon", "--socket", "s,max-priority=top"], 1, "not a priority"),
        (["daemon", "--socket", "s,memory=cuda:9=1G"], 1, "cuda"),
        (["daemon", "--idle-exit", "soon"], 1, "seconds"),
        (["daemon", "--pool", "host=none"], 1, "DEVICE=SIZE"),
        (["daemon", "--pool", "opencl:7=1G"], 1, "cannot use opencl"),
        (["daemon", "--quota", "nobody-at-all@1G"], 1, 'no user "nobody-at-all"'),
        (["daemon", "--quota", "tpu=1G"], 1, 'no device "tpu"'),
        (["set", "1"], 2, "--max-share or --memory"),
        (["set", "1", "--priority", "urgent"], 1, "not a priority"),
        (["set", "1", "--memory", "lots"], 1, "not a size"),
        (["set", "1", "--memory", "1.5"], 1, "give a unit"),
        (["daemon", "--pool", "host=0.5"], 1, "give a unit"),
        (["set", "absent", "--priority", "-3"], 1, "no such job"),
        (["sleep"], 2, "needs more"),
        (["wake", "1", "--timeout", "0"], 1, "seconds"),
        (["bench", "switch", "--model", "one"], 1, "twice"),
        (["bench", "fast"], 1, 'no suite "fast"'),
    ],
)
def test_mistakes_are_named(arguments, status, words):
    assert words in command(*arguments, status=status)


def handed_down(*options):
    words = command("run", "--name", "job", *options, "printenv", "CARPOOL_RUN").split()
    return [word for word in words if not word.startswith("run=")]


@pytest.mark.parametrize(
    ("option", "typed", "plain"),
    [
        ("--memory", "20Gi", "20G"),
        ("--memory", " CPU = 1.5 gi\r", "host=1536M"),
        ("--memory", "50 % ", "50%"),
        ("--memory", "None", "none"),
        ("--priority", "HIGH", "100"),
        ("--priority", " -3 ", "-3"),
        ("--share", " 3 ", "3"),
        ("--share", "NONE", "none"),
        ("--max-share", "12.5 % ", "12.5"),
        ("--preempt", "Guard ", "guard"),
    ],
)
def test_case_and_spaces_do_not_matter(option, typed, plain):
    assert handed_down(option, typed) == handed_down(option, plain) != handed_down()


def test_a_number_that_may_lack_its_unit_is_taken_with_a_warning():
    def said(*options):
        return command("run", *options, "true", stderr=subprocess.STDOUT)

    assert "this one is 16 B" in said("--memory", "16")
    assert "0.5%, not 50%" in said("--max-share", "0.5")
    assert said("--memory", "16B", "--memory", str(MIB), "--memory=0", "--max-share", "0.5%") == ""


def test_devices_and_priorities_are_spelled_freely_in_python(tmp_path, spawn):
    (tmp_path / "file").write_bytes(b"x")
    assert "on host" in command(
        "load", "a", tmp_path / "file", "--device", "HOST:0", "--mode=0o644"
    )
    child = spawn()  # a process keeps its settings for every later daemon
    child("segment = carpool.open('a', ' CPU'); carpool.set_job(priority=' High')")
    assert (child("segment.device"), listing("ps")[0]["priority"]) == ("host", 100)
    with pytest.raises(ValueError, match="only host memory can be copied on write, not cuda:0"):
        carpool.load("b", tmp_path / "file", "CUDA:0", access="copy_on_write")


def test_the_daemon_takes_tildes_and_units(daemon, folder, monkeypatch):
    daemon.end()
    monkeypatch.setenv("HOME", str(folder))
    other = Daemon("--socket=~/b, Max-Priority=LOW, memory = 2Mi", "--idle-exit", "5 min")
    monkeypatch.setenv("CARPOOL_SOCKET", "~/b")
    (folder / "file").write_bytes(bytes(4 * MIB))
    assert (folder / "b").is_socket()
    assert "2 MiB" in command("load", "a", folder / "file", status=1)
    other.end()


def test_a_full_disk_is_a_failure():
    with open("/dev/full", "w") as full:
        assert "cannot write" in command("ls", status=1, stdout=full)


def test_the_package_installs_the_command():
    script = Path(sys.executable).parent / "carpool"
    assert (
        subprocess.check_output([script, "--version"], text=True)
        == f"carpool {carpool.__version__}\n"
    )
    assert "--replace" in command("load", "--help")


@pytest.mark.slow
def test_bench_runs_every_suite_and_leaves_nothing():
    rows = listing("bench", "--quick")
    assert len({row["work"] for row in rows}) == 27
    assert all(row["seconds"] > 0 and row["cpu_seconds"] != 0 for row in rows)
    assert (carpool.segments(), used()) == ([], 0)
