"""What one user may do with another's memory. The uids are real, so these need root."""

import pytest

from support import needs_root

pytestmark = needs_root

OWNER, OTHER = 61001, 61002


@pytest.fixture
def owner(spawn):
    return spawn(CARPOOL_NAMESPACE="team").become(OWNER)


@pytest.fixture
def other(spawn):
    return spawn(CARPOOL_NAMESPACE="team").become(OTHER)


def test_the_mode_says_who_may_attach(owner, other, spawn):
    for mode in (0o600, 0o640, 0o644, 0o666):
        owner(f"carpool.publish('{mode:o}', {{'a': b'x'}}, mode={mode}, writable=True).close()")
    assert other("[each.name for each in carpool.segments()]") == ["644", "666"]
    assert other("bytes(carpool.open('644'))") == other("bytes(carpool.open('666', access='rw'))")
    for call in ("open('600')", "open('640')", "open('644', access='rw')"):
        with pytest.raises(PermissionError, match=f"uid {OWNER}"):
            other(f"carpool.{call}")
    colleague = spawn(CARPOOL_NAMESPACE="team").become(OTHER, groups=[OWNER])
    assert colleague("bytes(carpool.open('640'))") == b"x"


def test_a_reader_cannot_reopen_a_writable_segment(owner, other):
    owner("carpool.publish('name', {'a': b'x'}, mode=0o644, writable=True).close()")
    other("segment = carpool.open('name')")
    path = other("""next(p for p in (f'/proc/self/fd/{n}' for n in range(99))
                         if os.path.exists(p) and 'memfd:carpool ' in os.readlink(p))""")
    with pytest.raises(PermissionError):
        other(f"os.open({path!r}, os.O_RDWR)")


def test_only_the_owner_removes_or_replaces(owner, other):
    owner("carpool.publish('name', {'a': b'x'}, mode=0o666).close()")
    for call in ("remove('name')", "create('name', 1, replace=True)"):
        with pytest.raises(PermissionError, match="only its owner"):
            other(f"carpool.{call}")


def test_nobody_plants_a_name_in_a_default_namespace(spawn):
    with pytest.raises(PermissionError, match="another user's"):
        spawn(CARPOOL_NAMESPACE=str(OWNER)).become(OTHER)("carpool.create('name', 1)")


def test_engines_of_two_users_map_only_sealed_segments(owner, other):
    owner("""
engine = carpool.TransferEngine()
kv, weights = carpool.alloc(4096), carpool.publish("weights", {"a": b"sealed" * 9})
engine.register(kv, "kv", "rw"), engine.register(weights, "weights")
engine.register(memoryview(weights)[:6], "part")
""")
    other(
        "engine = carpool.TransferEngine(); peer = engine.connect(address)",
        address=owner("engine.address"),
    )
    transports = other("[peer.region(name).transport for name in ('kv', 'weights', 'part')]")
    assert transports == ["tcp", "mapped", "tcp"]
    other("""
mine = engine.register(bytearray(6))
peer.read(mine, peer.region("weights"), [(0, 0, 6)]).wait()
peer.write(mine, peer.region("kv"), [(0, 0, 6)]).wait()
""")
    assert owner("bytes(kv)[:6]") == b"sealed"
