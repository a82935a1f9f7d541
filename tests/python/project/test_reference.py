"""The references list every public name, and no other."""

import inspect
import re

import pytest

import carpool
import carpool.serve
import carpool.torch
import carpool.vllm
from manual import prose
from support import ROOT

C_NAME = re.compile(r"\b(?:carpool|CARPOOL|shmemx)_\w+")
PACKAGES = "serve", "torch", "vllm"


def declared(header):
    code = re.sub(r"/\*.*?\*/|#(ifndef|define) \w+_H\n", "", header.read_text(), flags=re.DOTALL)
    return set(C_NAME.findall(code))


def test_the_c_index_is_the_headers():
    extensions = {
        name
        for header in (ROOT / "include" / "carpool-shmem").glob("shmemx*.h")
        for name in declared(header)
        if name.startswith("shmemx_")
    }
    index = prose(ROOT / "docs" / "c.md").partition("## Index")[2]
    listed = set(re.findall(rf"`({C_NAME.pattern})`", index))
    assert listed == declared(ROOT / "include" / "carpool.h") | extensions


def python_entries():
    """Gives (owner, name, parameters or None) for what the first column of each table names. A
    member belongs to each class in its heading."""
    classes = []
    for line in prose(ROOT / "docs" / "python.md").splitlines():
        if line.startswith("#"):
            classes = re.findall(r"`(\w+)`", line)
        cell = line.split("|")[1] if line.startswith("|") else ""
        for module, name, parameters in re.findall(r"`([\w.]*)\.(\w+)(\(.*?\))?`", cell):
            for owner in [module] if module else classes:
                yield owner, name, parameters or None


@pytest.fixture
def owners():
    """The modules, and an object of each class, since attributes are not on the class."""
    segment = carpool.publish("a", {"b": b"c"})
    with carpool.TransferEngine() as engine:
        region, peer = engine.register(segment, "a"), engine.connect(engine.address)
        remote, request = peer.region("a"), peer.notify(b"")
        objects = [
            *(
                segment,
                segment.tensors()["b"],
                carpool.alloc(1),
                carpool.Group("a"),
                carpool.turn(),
            ),
            *(engine, region, peer, remote, region.blocks(1), request, *engine.notifications(10)),
            *(carpool.Atomic(remote, 0, "fetch"), *carpool.segments(), carpool.devices()[0]),
        ]
        yield {
            "carpool": carpool,
            "carpool.torch": carpool.torch,
            "carpool.vllm": carpool.vllm,
            "ElasticBuffer": carpool.ElasticBuffer,  # without what it inherits
            "MemPool": carpool.torch.MemPool,  # making one needs a card
            **{type(each).__name__: each for each in objects},
        }


def public_names(owner):
    names = vars(owner) if inspect.isclass(owner) else dir(owner)
    return {name for name in names if not name.startswith("_")}


def test_the_python_reference_has_every_public_name(owners):
    public = {(key, name) for key, owner in owners.items() for name in public_names(owner)}
    public ^= {("carpool", name) for name in (*PACKAGES, "__version__")}
    listed = {(owner, name) for owner, name, _ in python_entries()}
    listed |= {("carpool", owner) for owner, _ in listed if hasattr(carpool, owner)}
    assert listed == public
    assert public_names(carpool) == {*carpool.__all__, "open", *PACKAGES}


def shape_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.kind, each.default) for each in parameters if each.name != "self"]


def test_the_python_reference_has_the_signatures(owners):
    for owner, name, parameters in python_entries():
        actual = getattr(owners[owner], name)
        if parameters:
            assert shape_of(eval(f"lambda {parameters[1:-1]}: None")) == shape_of(actual), name
        else:
            assert not inspect.isroutine(actual), name


def test_a_groups_priority_does_not_seem_to_be_settable():
    group = carpool.Group("a", priority=3)
    with pytest.raises(AttributeError):
        group.priority = 5
    assert group.priority == 3
