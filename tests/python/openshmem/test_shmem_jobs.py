"""How OpenSHMEM jobs start and end, under each launcher."""

import os
import pty
import re
import signal
import sys
from pathlib import Path

import pytest

import carpool
from hosts import FAR, NEAR, Hosts
from pes import (
    FAMILIES,
    LOCAL_MPIRUN,
    OSHRUN,
    SOURCES,
    Cluster,
    begin,
    build,
    finish,
    launch,
    passed_cases,
    written_cases,
)
from support import ROOT, eventually, used

pytestmark = pytest.mark.slow

LIBRARY = str(Path(carpool.__file__).parent / "lib" / "libcarpool-shmem.so.1")
LAUNCHERS = {"oshrun": [OSHRUN], "mpirun": LOCAL_MPIRUN}
both_transports = pytest.mark.parametrize("transport", ["mapped", "tcp"])


@both_transports
@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("case", ["again_and_again", "start_pes_alone"])
def test_jobs_end_well(cases, case, launcher, transport):
    job = begin(*LAUNCHERS[launcher], "-np", 3, cases, case, CARPOOL_TRANSPORT=transport)
    assert finish(job) == ("", "")
    eventually(lambda: used() == 0)


def test_with_no_launcher_a_program_is_one_pe(cases):
    assert passed_cases(finish(begin(cases, *FAMILIES))[0]) == written_cases()
    finish(begin(cases, "again_and_again"))


def test_a_program_may_close_fds_before_it_initializes(cases):
    launch(2, cases, "with_every_fd_closed")


def test_a_launcher_without_pmix_is_refused(cases):
    assert "srun --mpi=pmix" in finish(begin(cases, "rma", SLURM_STEP_NUM_TASKS=2), 1)[1]


@both_transports
@pytest.mark.parametrize(
    ("how", "status", "words"),
    [
        ("crash", 137, "killed by signal 9"),
        ("vanish", 1, "exited with status 0 without finalizing"),
        ("exit 3", 3, "exited with status 3"),
        ("global_exit 5", 5, "called shmem_global_exit(5)"),
    ],
)
def test_one_pes_end_ends_the_job_and_is_named(cases, how, status, words, transport):
    options = {"HOW": how, "WHO": 4, "CARPOOL_TRANSPORT": transport}
    output, complaints = launch(5, cases, "fail", status=status, **options)
    (line,) = complaints.splitlines()
    assert line.startswith("carpool-oshrun: PE 4 ") and words in line
    assert output.count("buffered") == (4 if how in ("crash", "vanish") else 5)


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("who", [0, 2])
def test_a_global_exit_with_0_is_a_success(cases, launcher, who):
    job = begin(*LAUNCHERS[launcher], "-np", 4, cases, "fail", HOW="global_exit 0", WHO=who)
    assert finish(job) == ("buffered\n" * 4, "")


@pytest.mark.parametrize(("how", "status", "who"), [("crash", 137, 0), ("global_exit 5", 5, 2)])
def test_mpirun_gives_the_status(cases, how, status, who):
    finish(begin(*LOCAL_MPIRUN, "-np", 3, cases, "fail", HOW=how, WHO=who), status)


def test_a_pe_that_returns_early_does_not_hang_a_barrier(cases):
    _, complaints = launch(2, cases, "fail", status=1, HOW="exit 0", WHO=1)
    assert "PE 0: shmem_barrier_all: PE 1 has finalized or exited" in complaints


@pytest.mark.parametrize(("code", "words"), [(0, "others wait for it"), (4, "with status 4")])
def test_a_pe_that_never_initializes_does_not_hang_the_others(cases, code, words):
    script = f'case $CARPOOL_LAUNCH in 1/*) exit {code};; esac; exec "$@"'
    _, complaints = launch(3, "sh", "-c", script, "sh", cases, "rma", status=code or 1)
    assert "PE 1 exited" in complaints and words in complaints


@pytest.mark.parametrize("far_pes", [0, 1, 2])
def test_nor_does_it_under_mpirun(cases, spawn, folder, far_pes):
    """mpirun notices by itself only if the others have got that far first."""
    gone = folder / "gone"
    wait = f"until [ -e {gone} ]; do sleep 0.1; done; sleep 0.5"
    script = folder / "script"
    script.write_text(f"[ $PMIX_RANK = 2 ] && exec touch {gone}; {wait}; exec {cases} rma")
    if far_pes:
        job = Cluster(spawn, folder).begin(3 - far_pes, far_pes, "sh", script)
    else:
        job = begin(*LOCAL_MPIRUN, "-np", 3, "sh", script)
    assert "PE 2 exited, but others wait for it" in finish(job, 1)[1]


def test_pes_that_are_only_late_and_silent_are_waited_for(cases, spawn, folder):
    late = "case $PMIX_RANK in [13]) exec >/dev/null 2>&1; sleep 2;; esac"
    (folder / "script").write_text(f"{late}; exec {cases} say_transports")
    finish(Cluster(spawn, folder).begin(2, 2, "sh", folder / "script"))


@both_transports
@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("pe", "shmem_long_p: there is no PE 2; the job has 2"),
        ("stack", "shmem_getmem: the address 0x"),
        ("length", "shmem_long_put: 18446744073709551615 bytes"),
        ("alignment", "shmem_int_atomic_inc: the address 0x"),
        ("context", "shmem_ctx_long_atomic_add: the context is SHMEM_CTX_INVALID"),
        ("wait", "shmem_long_wait_until: the address 0x"),
        ("comparison", "shmem_long_test: 17 is not one of"),
        ("free", "shmem_free: 0x"),
        ("null", "shmem_long_sum_reduce: the address (nil) is not symmetric"),
        ("root", "shmem_broadcastmem: the root is 2"),
        ("set", "shmem_barrier: PE_start 0, logPE_stride 1 and PE_size 2"),
        ("lock", "shmem_clear_lock: nobody has"),
    ],
)
def test_misuse_is_reported_with_the_calls_name(cases, how, words, transport):
    options = {"HOW": how, "WHO": 1, "CARPOOL_TRANSPORT": transport}
    assert f"carpool: PE 1: {words}" in launch(2, cases, "fail", status=1, **options)[1]


def test_a_call_before_init_is_reported(cases):
    assert (
        "shmem_long_p: OpenSHMEM is not initialized"
        in finish(begin(cases, "a_call_before_init"), 1)[1]
    )


def test_exit_handlers_from_before_init_may_still_communicate(cases):
    assert launch(2, cases, "late_exit_handler")[0] == "3\n"


def test_a_forked_child_cannot_initialize_but_a_program_that_a_pe_runs_is_alone(cases):
    for launcher in LAUNCHERS.values():
        output, complaints = finish(begin(*launcher, "-np", 2, cases, "children"))
        assert output.count("mapped") == 2 and complaints.count("must exec") == 2


def test_output_is_flushed_and_exit_handlers_get_their_time(cases):
    assert launch(2, cases, "slow_global_exit")[0] == "answer\nhandled\n"


def test_an_exit_handler_that_loses_its_peer_keeps_the_status(cases):
    case = "exit_handler_outlives_its_peer"
    assert "cannot reach" not in launch(2, cases, case, status=7, CARPOOL_TRANSPORT="tcp")[1]


def test_an_active_set_of_all_notices_a_pe_that_has_left(cases):
    assert "shmem_barrier: PE 0 has finalized" in launch(2, cases, "lonely_set", status=1)[1]


def test_collectives_that_do_not_match_are_pointed_out(cases):
    job = begin(OSHRUN, "-np", 2, cases, "lonely_malloc")
    line = job.stderr.readline()
    job.terminate()
    finish(job, 143)
    assert "shmem_malloc" in line and "shmem_barrier_all" in line


def test_a_limit_on_the_size_of_files_limits_the_heap(cases):
    limited = ["prlimit", f"--fsize={64 << 20}", cases, "fill_the_heap"]
    assert finish(begin(*limited))[0].split()[0] == "3"
    assert "ulimit -f" in finish(begin(*limited, SHMEM_SYMMETRIC_SIZE="1G"), 1)[1]


def test_different_programs_share_only_the_heap(cases, tmp_path):
    (tmp_path / "a.c").write_text(
        "#include <shmem.h>\n"
        "int main(void) { shmem_init(); shmem_calloc(1, 8); shmem_barrier_all(); }"
    )
    other = build(tmp_path / "other", tmp_path / "a.c")
    script = f'case $CARPOOL_LAUNCH in 1/*) exec {other};; esac; exec "$@"'
    _, complaints = launch(2, "sh", "-c", script, "sh", cases, "beside_another_program", status=1)
    assert "shmem_long_p" in complaints and "runs another program" in complaints


def pids_of(stream, count):
    lines = [stream.readline().split() for _ in range(count)]
    return {int(pe): int(pid) for pe, pid in lines}


def have_ended(pids):
    def has_ended(pid):
        try:
            return ") Z " in Path(f"/proc/{pid}/stat").read_text()
        except OSError:
            return True

    return all(map(has_ended, pids.values()))


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, -2), (signal.SIGKILL, -9)]
)
def test_a_signal_to_the_launcher_ends_pes_behind_a_script(cases, number, status):
    job = begin(OSHRUN, "-np", 4, "sh", "-c", f"{cases} hang; exit")
    pids = pids_of(job.stdout, 4)
    job.send_signal(number)
    finish(job, status)
    eventually(lambda: have_ended(pids))


def test_ctrl_c_at_a_terminal_ends_the_job(cases):
    ours, theirs = pty.openpty()
    command = f"exec setsid --ctty {OSHRUN} -np 4 {cases} hang <{os.ttyname(theirs)}"
    job = begin("sh", "-c", command)
    pids = pids_of(job.stdout, 4)
    os.write(ours, b"\x03")
    assert finish(job, -signal.SIGINT)[1] == "" and have_ended(pids)
    os.close(ours)
    os.close(theirs)


def test_a_stopped_pe_is_killed_when_another_dies(cases):
    job = begin(OSHRUN, "-np", 2, cases, "hang")
    pids = pids_of(job.stdout, 2)
    os.kill(pids[0], signal.SIGSTOP)
    os.kill(pids[1], signal.SIGSEGV)
    assert f"PE 1 (pid {pids[1]}) was killed by signal 11" in finish(job, 139)[1]
    assert have_ended(pids)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "say how many PEs"),
        (["-np", "2"], 2, "name a program"),
        (["-np", "two", "true"], 2, "not two"),
        (["-np"], 2, "not missing"),
        (["--host", "a", "true"], 2, "no option --host"),
        (["-n", "2", "/absent"], 127, "cannot run /absent: No such file"),
        (["-n", "2", "--", "/etc"], 126, "cannot run /etc"),
        (["-np", "2", "true"], 0, ""),
    ],
)
def test_the_launchers_arguments(arguments, status, words):
    assert words in finish(begin(OSHRUN, *arguments), status)[1]


@pytest.fixture
def unique_id(spawn, tmp_path):
    """Made by a process that is not a PE."""
    maker = spawn()
    maker("import ctypes; id = ctypes.create_string_buffer(256)")
    assert maker("ctypes.CDLL(path).shmemx_get_uniqueid(id)", path=LIBRARY) == 0
    (tmp_path / "id").write_bytes(maker("id.raw"))
    return tmp_path / "id"


def join(cases, unique_id, pe, pes):
    return begin(cases, "from_a_unique_id", ID_FILE=unique_id, PE=pe, PES=pes)


def test_a_unique_id_serves_once(cases, unique_id):
    for job in [join(cases, unique_id, pe, 3) for pe in range(3)]:
        finish(job)
    assert "its id was used before" in finish(join(cases, unique_id, 0, 1), 2)[1]


@pytest.mark.parametrize(("pe", "pes", "words"), [(0, 2, "another process"), (1, 3, "others say")])
def test_pes_that_disagree_all_end(cases, unique_id, pe, pes, words):
    jobs = [join(cases, unique_id, 0, 2), join(cases, unique_id, pe, pes)]
    assert words in "".join(job.communicate(timeout=60)[1] for job in jobs)
    assert all(job.returncode in (1, 2) for job in jobs)


def test_a_wrong_ticket_is_turned_away(cases, unique_id, tmp_path):
    forged = bytearray(unique_id.read_bytes())
    forged[16] ^= 1
    (tmp_path / "forged").write_bytes(forged)
    finish(join(cases, tmp_path / "forged", 0, 1), 1)
    finish(join(cases, unique_id, 0, 1))


def test_beside_mpi(tmp_path):
    program = build(tmp_path / "both", SOURCES / "programs" / "with_mpi.c", CARPOOL_CC="mpicc")
    finish(begin(*LOCAL_MPIRUN, "-np", 3, program))


def test_from_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = begin(*torchrun, *rendezvous, ROOT / "examples" / "torchrun.py", GLOO_SOCKET_IFNAME="lo")
    assert finish(job)[0] == "2 PEs have counted to 2\n"


@pytest.mark.parametrize(
    ("placement", "transports", "encrypt"),
    [("slot", "mapped mapped tcp tcp tcp", 0), ("node", "mapped tcp mapped tcp tcp", 1)],
)
def test_the_specification_on_two_hosts(cases, spawn, folder, placement, transports, encrypt):
    job = Cluster(spawn, folder).begin(
        2, 3, "--map-by", placement, cases, *FAMILIES, "say_transports", CARPOOL_ENCRYPT=encrypt
    )
    output, _ = finish(job)
    assert passed_cases(output) == written_cases()
    assert output.split()[-7:-2] == transports.split()


@pytest.mark.parametrize("victim", [0, 2])
def test_pes_on_two_hosts_name_the_one_that_died(spawn, victim):
    hosts = Hosts(spawn, CARPOOL_INTERFACE="cable")
    hosts.near("import ctypes; id = ctypes.create_string_buffer(256)")
    hosts.near("ctypes.CDLL(path).shmemx_get_uniqueid(id)", path=LIBRARY)
    code = f"""if True:
        import ctypes, os, sys
        shmem = ctypes.CDLL({LIBRARY!r})
        shmem.shmemx_init_uniqueid({hosts.near("id.raw")!r}, int(sys.argv[1]), 3)
        shmem.shmem_barrier_all()
        print(flush=True)
        while True:
            shmem.shmem_barrier_all()"""
    jobs = [
        begin(*hosts.on(host), sys.executable, "-c", code, pe, CARPOOL_INTERFACE="")
        for pe, host in enumerate([hosts.near, hosts.far, hosts.far])
    ]
    assert [job.stdout.readline() for job in jobs] == ["\n"] * 3
    jobs[victim].kill()
    for pe, job in enumerate(jobs):
        _, complaints = finish(job, -9 if pe == victim else 1)
        assert pe == victim or f"PE {victim} has died" in complaints


LISTEN_IN = """
import ctypes, socket
id = ctypes.create_string_buffer(256)
assert ctypes.CDLL(path).shmemx_get_uniqueid(id) == 0
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW | socket.SOCK_NONBLOCK, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 2**24)  # SO_RCVBUFFORCE
tap.bind(("cable", 0))
"""
HEARD = """
heard = b""
while __import__("select").select([tap], [], [], 0)[0]:
    heard += tap.recv(2**17)
"""
TELL_A_SECRET = f"""if True:
    import ctypes, sys
    shmem, pe = ctypes.CDLL({LIBRARY!r}), int(sys.argv[1])
    if shmem.shmemx_init_uniqueid(bytes.fromhex(sys.argv[2]), pe, 2):
        sys.exit(2)
    shmem.shmem_malloc.restype = ctypes.c_void_p
    there = ctypes.c_void_p(shmem.shmem_malloc(8))
    shmem.shmem_putmem(there, b"a secret", 8, 1 - pe)
    shmem.shmem_barrier_all()
    assert ctypes.string_at(there, 8) == b"a secret"
"""


def tapped_hosts(spawn, encrypt):
    hosts = Hosts(spawn, CARPOOL_INTERFACE="cable", CARPOOL_ENCRYPT=str(encrypt))
    hosts.near(LISTEN_IN, path=LIBRARY)

    def start(pe, **variables):
        command = sys.executable, "-c", TELL_A_SECRET, pe, hosts.near("id.raw").hex()
        host = hosts.far if pe else hosts.near
        return begin(*hosts.on(host), *command, CARPOOL_INTERFACE="", **variables)

    return hosts, start


@pytest.mark.parametrize("encrypt", [0, 1])
def test_an_encrypted_job_hides_its_start_up_too(spawn, encrypt):
    hosts, start = tapped_hosts(spawn, encrypt)
    for job in [start(0), start(1)]:
        finish(job)
    hosts.near(HEARD)
    name_and_ticket = hosts.near("id.raw[8:16], id.raw[16:32]")
    for text in *name_and_ticket, b"a secret", f"{FAR}:".encode():
        assert (text in hosts.near("heard")) == (not encrypt)


def test_a_job_needs_the_users_secret_to_encrypt_and_never_falls_back(spawn, folder):
    (folder / "other").write_text("another secret")
    complaints = finish(tapped_hosts(spawn, 1)[1](1, CARPOOL_SECRET_FILE=folder / "other"), 2)[1]
    assert re.search(f"the job at {NEAR}:.* has another secret", complaints)
    complaints = finish(tapped_hosts(spawn, 0)[1](1, CARPOOL_ENCRYPT=1), 2)[1]
    assert "PE 1" in complaints and "made the job's id" in complaints


def test_the_specification_over_ucx_on_two_hosts(cases, spawn, folder):
    ucx = {"CARPOOL_TRANSPORT": "ucx", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "cable"}
    own_sysfs = "unshare", "--mount", "sh", "-c", 'mount -t sysfs sysfs /sys && exec "$@"', "sh"
    job = Cluster(spawn, folder).begin(1, 1, *own_sysfs, cases, "rma", "say_transports", **ucx)
    assert "\nucx\n" in finish(job)[0]
