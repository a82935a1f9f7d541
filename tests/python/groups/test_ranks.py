"""Jobs of two ranks on two cards, each rank waiting for the other inside its turn."""

import mmap
import time
from ctypes import addressof, c_char, c_uint32, c_uint64, c_void_p

import pytest

import carpool
import cuda_programs
from devices import POOL, Device, call, enter
from jobs import run
from support import eventually, noise

pytestmark = [pytest.mark.slow, pytest.mark.kinds("cuda"), pytest.mark.timeout(60)]

SIZE, ROUNDS = POOL * 5 // 8, 12

# As a collective's kernel does, it says that it has begun and waits for the other rank's.
MEET = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry meet(.param .u64 own, .param .u64 other, .param .u32 round) {
    .reg .pred %early;
    .reg .b32 %round, %seen;
    .reg .b64 %at;
    ld.param.u32 %round, [round];
    ld.param.u64 %at, [own];
    st.volatile.global.u32 [%at], %round;
    ld.param.u64 %at, [other];
again:
    ld.volatile.global.u32 %seen, [%at];
    setp.lt.u32 %early, %seen, %round;
    @%early bra again;
    ret;
}"""


def map_words(path):
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 4096)


class GroupRank:
    def __init__(self, rank, path):
        self.rank, self.words, self.group = rank, map_words(path), carpool.Group(path.name)
        with self.group.turn(30):
            self.memory = self.group.alloc(SIZE, f"cuda:{rank}")
            self.memory.write(noise(99, rank))

    def step(self, number):
        with self.group.turn(30):
            self.words[self.rank] = number
            while self.words[1 - self.rank] < number:
                time.sleep(0.001)
            assert self.memory.read(0, 99) == noise(99, self.rank)


class SwappedRank:
    """It knows nothing of Carpool."""

    def __init__(self, rank, path):
        self.driver = cuda_programs.driver = enter(Device(f"cuda:{rank}"))
        self.stream = cuda_programs.stream = cuda_programs.made("cuStreamCreate", 1)
        self.values, self.words = cuda_programs.Values(SIZE), map_words(path)
        start = addressof(c_char.from_buffer(self.words))
        call(self.driver, "cuMemHostRegister_v2", start, 4096, 3)
        start = cuda_programs.made("cuMemHostGetDevicePointer_v2", start, 0)
        self.places = [c_uint64(start + 64 * each) for each in (rank, 1 - rank)]
        self.meet = cuda_programs.load(MEET, b"meet")

    def step(self, number):
        values = [*self.places, c_uint32(number)]
        listed = (c_void_p * 3)(*map(addressof, values))
        call(self.driver, "cuLaunchKernel", self.meet, *[1] * 6, 0, self.stream, listed, None)
        call(self.driver, "cuStreamSynchronize", self.stream)
        assert self.values.are_right()


def work(rank, delay):
    time.sleep(delay)
    for number in range(1, ROUNDS + 1):
        rank.step(number)


@pytest.mark.parametrize(
    ("kind", "jobs"), [("GroupRank", "ab"), ("GroupRank", "aa"), ("SwappedRank", "ab")]
)
def test_two_models_never_each_hold_one_card(device, spawn, restart, folder, kind, jobs):
    if not device.is_double:
        pytest.skip("needs two cards")
    restart(*device.pools, "--pool", f"cuda:1={POOL}")
    ranks = []
    for job, path in zip(jobs, [folder / "one", folder / "other"], strict=True):
        path.write_bytes(bytes(4096))
        for rank in 0, 1:
            prefix = run("--swap", "--name", job) if kind == "SwappedRank" else ()
            ranks.append(spawn(prefix, CARPOOL_JOB=job, CARPOOL_DOUBLE_PATIENT="1"))
            making = f"import test_ranks; own = test_ranks.{kind}(rank, path)"
            ranks[-1](making, rank=rank, path=path)
    for child, delay in zip(ranks, [0, 0.3, 0.3, 0], strict=True):  # each begins on another card
        child.begin("test_ranks.work(own, delay)", delay=delay)
    for child in ranks:
        child.finish()


def test_a_turn_that_grows_is_refused_if_ranks_wait_for_each_other_behind_it(device, spawn):
    first, second, single = spawn(CARPOOL_JOB="a"), spawn(CARPOOL_JOB="a"), spawn()
    for rank in first, second:
        rank("with carpool.turn(): held = carpool.alloc(24 << 20, device)", device=device)
        rank("carpool.sleep()")
    single("(turn := carpool.turn(30)).__enter__(); held = carpool.alloc(20 << 20, d)", d=device)
    first("(turn := carpool.turn()).__enter__(); None")
    second.begin("with carpool.turn(30): pass")
    with pytest.raises(MemoryError):
        single("carpool.alloc(24 << 20, d)")
    single("turn.__exit__()")
    second.finish()


def test_a_rank_has_another_job_give_way_and_not_the_rank_that_waits_for_it(device, spawn):
    first, second, single = spawn(CARPOOL_JOB="a"), spawn(CARPOOL_JOB="a"), spawn()
    for child in second, first, single:
        child("turn = carpool.turn(30, time_slice=0).__enter__()")
        child("held = carpool.alloc(size, device)", size=POOL * 3 // 8, device=device)
        if child is second:
            child("turn.__exit__(); carpool.sleep()")
    second.begin("turn = carpool.turn(30).__enter__()")
    eventually(lambda: single("turn.wanted") or first("turn.wanted"))
    assert not first("turn.wanted")
    single("turn.__exit__()")
    second.finish()
    assert single("held.asleep")
