"""The plug-in in real vLLM servers, whose tokens must equal a stock server's.

The tests share two servers. `smol` starts from a damaged checkpoint that an update repairs, so each
comparison with the stock server also checks that the update is still there."""

import contextlib
import json
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import MIB, Child, command, eventually, listing
from vllm_servers import (
    DISTILGPT2,
    LONG_PROMPT,
    SMALL_CACHE,
    SMOL,
    Server,
    checkpoint,
    shared_daemon,
    stock,
    stock_tokens,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

POOL = 2000 * MIB  # two versions of smol's 513 MiB of weights, with two updates and the caches
BLOCK = 128  # tokens, in the KV cache
BLOCK_SIZE = 30 * BLOCK * 1536  # bytes, of smol's
# Parts of two fused parameters, and a whole one.
DAMAGED = [f"model.layers.{each}.weight" for each in ("2.self_attn.k_proj", "9.mlp.up_proj")]
DAMAGED += ["model.norm.weight"]


@pytest.fixture(scope="module", autouse=True)
def daemon():
    with shared_daemon(POOL) as running:
        yield running


@pytest.fixture(scope="module")
def home(daemon):
    return daemon.home


@pytest.fixture(scope="module")
def trainer(daemon, home):
    """A process with `good`, the state dict, and `bad`, the checkpoint's damaged tensors."""
    child, folder = Child(), home / "smol"
    shutil.copytree(checkpoint(SMOL), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    child("import carpool.vllm, safetensors.torch as files, torch")
    child("good = files.load_file(path)", path=checkpoint(SMOL) / "model.safetensors")
    child("bad = {name: good[name].flip(0) for name in names}", names=DAMAGED)
    child("files.save_file(good | bad, folder / 'model.safetensors')", folder=folder)
    child("def publish(tensors): carpool.vllm.publish(folder, tensors, timeout=300)")
    yield child
    child.kill()


def serve(model, name, *options, **variables):
    variables |= {"CARPOOL_VLLM": "1", "CARPOOL_JOB": name, "VLLM_SERVER_DEV_MODE": "1"}
    return Server(model, "--enable-prompt-tokens-details", *options, name=name, **variables)


@pytest.fixture(scope="module")
def servers(trainer, home):
    stock(SMOL), stock(DISTILGPT2)
    smol = serve(
        home / "smol", "smol", "--enable-sleep-mode", *SMALL_CACHE, CARPOOL_VLLM_SLICE="0.2"
    )
    gpt = serve(DISTILGPT2, "gpt", CARPOOL_VLLM_WEIGHTS="private", CARPOOL_VLLM_PRIORITY="high")
    try:
        smol.wait(), gpt.wait()
        smol.damaged_answer = smol.tokens(LONG_PROMPT, 12)
        for name in DAMAGED:
            trainer("publish({name: good[name]})", name=name)
        yield smol, gpt
    finally:
        for each in (smol, gpt):
            each.kill()
            print(each.log)


@pytest.fixture
def smol(servers):
    return servers[0]


@pytest.fixture
def gpt(servers):
    return servers[1]


def right(model=SMOL, count=12, prompt=LONG_PROMPT):
    return stock_tokens(model, prompt, count)


def answer(server):
    """The tokens, and how many of the prompt's came from the prefix cache."""
    reply = server.complete(LONG_PROMPT, 12)
    return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens


def weights():
    return [each for each in listing("ls") if each["size"] > 500 * MIB]


class Stream:
    """A request that has begun to answer, and would go on for longer than any test."""

    def __init__(self, server, prompt=LONG_PROMPT):
        self._chunks, self._tokens = server.complete(prompt, 750, stream=True), []
        self.first(1)

    def first(self, count):
        while len(self._tokens) < count:
            self._tokens += next(self._chunks).choices[0].token_ids
        return self._tokens[:count]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._chunks.close()


def running_requests(server):
    return server.metric("num_requests_running")


@pytest.fixture
def rival(spawn):
    """take() enters a turn with nearly the whole pool, so that every server must sleep."""
    child = spawn()
    child(
        "def take(priority=0, timeout=120):\n"
        "    global turn, room\n"
        "    turn = carpool.Group('rival', priority).turn(timeout).__enter__()\n"
        "    try: room = turn.group.alloc(size, on_sleep='discard')\n"
        "    except BaseException: turn.__exit__(); raise\n"
        "def give(): room.close(); turn.__exit__()",
        size=POOL - 16 * MIB,
    )
    return child


@contextlib.contextmanager
def room_for(size, child):
    """Fills the rest of the pool with memory that takes no turns."""
    child("take(); give()")
    child("ballast = carpool.alloc(rest)", rest=POOL - size)
    try:
        yield
    finally:
        child("ballast.close()")


def group_of(server):
    (row,) = (row for row in listing("ps") if row["job"] == server.name)
    return next(each for each in row["groups"] if each["minimum"])


def blocks_of(server):
    return group_of(server)["committed"] / BLOCK_SIZE


@contextlib.contextmanager
def room_for_blocks(count, smol, rival):
    """Beside smol's weights and its minimum. Gives a function that changes the count."""
    rival("take(); give()")
    smol.tokens("a", 1)
    rest = POOL - weights()[0]["size"] // MIB * MIB - 3 * MIB - BLOCK_SIZE
    rival("ballast = carpool.elastic(rest, page_size=65536)", rest=rest)

    def leave(count):
        rival("ballast.set_minimum(size, timeout=60)", size=rest - count * BLOCK_SIZE)

    try:
        leave(count)
        yield leave
    finally:
        rival("ballast.close()")


def test_updates_in_parts_repair_the_checkpoint(smol):
    assert smol.damaged_answer != right()
    assert smol.tokens(LONG_PROMPT, 12) == right()
    assert [each["version"] for each in weights()] == [1 + len(DAMAGED)]


def test_a_discarded_cache_is_forgotten_and_a_kept_one_is_used(smol, rival):
    answer(smol)
    assert answer(smol) == (right(), BLOCK)
    rival("take(); give()")
    assert answer(smol) == (right(), 0)
    assert answer(smol) == (right(), BLOCK)


def test_the_cache_grows_with_the_blocks_in_use_and_keeps_only_prefixes(smol, rival):
    rival("take(); give()")
    assert group_of(smol)["minimum"] == BLOCK_SIZE and blocks_of(smol) == 1
    with Stream(smol), Stream(smol, "Once upon a time"):
        assert blocks_of(smol) == 4
    eventually(lambda: blocks_of(smol) == 2)
    assert answer(smol) == (right(), BLOCK)


def test_an_idle_server_gives_up_its_prefixes_and_stays_awake(smol, rival):
    with room_for_blocks(4, smol, rival) as leave:
        answer(smol)
        swaps = group_of(smol)["swaps"]
        leave(0)
        assert blocks_of(smol) == 1
        leave(4)
        assert answer(smol) == (right(), 0) and group_of(smol)["swaps"] == swaps


def test_a_busy_server_gives_up_its_prefixes_and_keeps_the_blocks_in_use(smol, rival):
    prompt = "Once upon a time"
    expected = right(count=100, prompt=prompt)
    with room_for_blocks(4, smol, rival) as leave:
        answer(smol)
        with Stream(smol, prompt) as stream:
            swaps = group_of(smol)["swaps"]
            leave(1)
            assert blocks_of(smol) == 2 and running_requests(smol) == 1
            assert stream.first(100) == expected and group_of(smol)["swaps"] == swaps
        leave(4)
        assert answer(smol) == (right(), 0)


def test_requests_wait_while_the_cache_cannot_grow(smol, rival):
    prompts = ["Once upon a time", "The best way to share a car is", "A ferry"]
    expected = [right(prompt=each) for each in prompts]
    with room_for_blocks(1, smol, rival) as leave, ThreadPoolExecutor() as threads:
        assert list(threads.map(smol.tokens, prompts, [12] * 3)) == expected
        two_blocks = threads.submit(smol.tokens, LONG_PROMPT, 12)
        eventually(lambda: smol.metric("num_requests_waiting") == 1)
        assert smol.tokens(prompts[0], 12) == expected[0] and not two_blocks.done()
        leave(2)
        assert two_blocks.result() == right()


def test_a_sleeping_server_drops_its_prefixes_if_they_keep_it_from_waking(smol, rival):
    prompt = "Once upon a time"
    with room_for_blocks(8, smol, rival) as leave:
        for first in 1000, 2000, 3000:
            smol.tokens(list(range(first, first + BLOCK + 1)), 1)
        command("sleep", "smol")
        leave(1)
        assert blocks_of(smol) >= 4 and smol.tokens(prompt, 12) == right(prompt=prompt)


def test_an_update_waits_for_the_room_that_running_requests_have(smol, trainer, rival):
    prompt = "Once upon a time"
    expected, before = right(count=100, prompt=prompt)[:60], weights()[0]["version"]
    for_a_copy = weights()[0]["size"] // BLOCK_SIZE + 4
    with room_for_blocks(for_a_copy, smol, rival), ThreadPoolExecutor(8) as threads:
        answers = threads.map(smol.tokens, [prompt] * 8, [60] * 8)
        eventually(lambda: running_requests(smol) == 8)
        trainer("publish({name: good[name] for name in bad})")
        assert list(answers) == [expected] * 8
    assert weights()[0]["version"] == before + 1


def test_two_models_run_together_where_their_whole_caches_would_not_fit(smol, gpt, rival):
    with room_for(880 * MIB, rival), Stream(smol) as first, Stream(gpt) as second:
        swaps = [group_of(each)["swaps"] for each in (smol, gpt)]
        assert (first.first(12), second.first(12)) == (right(), right(DISTILGPT2))
        assert [group_of(each)["state"] for each in (smol, gpt)] == ["in turn"] * 2
        assert [group_of(each)["swaps"] for each in (smol, gpt)] == swaps


def test_two_models_swap_in_a_pool_that_fits_one(smol, gpt, rival):
    with room_for(700 * MIB, rival):
        for _ in range(2):
            assert answer(smol) == (right(), 0)
            assert answer(gpt) == (right(DISTILGPT2), 0)


def test_streams_pause_for_a_rival_and_go_on_with_the_same_tokens(smol, rival):
    short, other = "Once upon a time", LONG_PROMPT.replace("ferry", "train")
    smol.tokens(other, 1)
    before = smol.metric("generation_tokens_total")
    with Stream(smol) as first, Stream(smol, short) as second:
        rival("take()")
        assert running_requests(smol) == 2
        count = int(smol.metric("generation_tokens_total") - before) + 12  # well past the pause
        rival("give()")
        tokens = first.first(count), second.first(count)
    assert tokens == (right(count=count), right(count=count, prompt=short))
    assert smol.metric("num_preemptions_total") == 0  # nothing was computed again
    assert smol.tokens(other, 12) == right(prompt=other)  # its cached block was not kept


def test_a_request_that_waits_for_room_can_be_cancelled(smol, rival):
    with Stream(smol):
        rival("take()")
        assert running_requests(smol) == 1
    eventually(lambda: running_requests(smol) == 0)
    rival("give()")
    assert smol.tokens(LONG_PROMPT, 12) == right()


def test_a_busy_server_gives_way_by_priority(gpt, rival):
    with Stream(gpt):
        with pytest.raises(TimeoutError):
            rival("take(priority=99, timeout=1)")
        rival("take(priority=101)")
        assert running_requests(gpt) == 1
    rival("give()")


def test_requests_fail_and_the_server_lives_while_no_room_can_be_made(smol, rival):
    import openai

    with (
        room_for(100 * MIB, rival),
        pytest.raises(openai.InternalServerError, match=r"Carpool cannot wake the model: .*MiB"),
    ):
        answer(smol)
    assert answer(smol) == (right(), 0)


@pytest.mark.parametrize("level", [1, 2])
def test_vllms_own_sleep_and_wake_up(smol, level):
    def resident():
        return sum(row["resident"] for row in listing("ps") if row["job"] == "smol")

    answer(smol)
    assert resident() > 100 * MIB
    smol.request(f"/sleep?level={level}")
    assert json.loads(smol.request("/is_sleeping", "GET"))["is_sleeping"] and resident() == 0
    smol.request("/wake_up")
    assert not json.loads(smol.request("/is_sleeping", "GET"))["is_sleeping"]
    assert resident() > 100 * MIB
    assert answer(smol) == (right(), 0)


def test_an_update_drops_the_prefix_cache_also_in_mid_stream(smol, trainer):
    answer(smol)
    trainer("publish(bad)")
    assert answer(smol) == (smol.damaged_answer, 0)
    with Stream(smol):
        trainer("publish({name: good[name] for name in bad})")
        assert running_requests(smol) == 1
        assert smol.tokens(LONG_PROMPT, 12) == right()


def test_a_stream_goes_on_across_an_update_and_no_other_request_gets_its_blocks(smol, trainer):
    def ask(prompt):
        reply = smol.complete(prompt, 4)
        return reply.choices[0].token_ids, reply.usage.prompt_tokens_details.cached_tokens

    prompt = list(range(1000, 1100))
    trainer("publish(bad)")
    before = smol.metric("generation_tokens_total")
    with Stream(smol, prompt) as stream:
        trainer("publish({name: good[name] for name in bad})")
        assert smol.tokens(LONG_PROMPT, 12) == right()
        so_far = len(prompt) + int(smol.metric("generation_tokens_total") - before)
        start = so_far // BLOCK * BLOCK  # of a block that is filled after the update
        whole = prompt + stream.first(start + BLOCK + 4 - len(prompt))
    assert smol.metric("num_preemptions_total") == 0
    assert ask(whole[: start + 1])[1] == 0
    assert ask(whole) == (right(count=4, prompt=tuple(whole)), start)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ("{'model.layers.1.mlp.gate.weight': torch.ones(3)}", "no module or parameter named"),
        ("{'model.layers.1.mlp.up_proj.bias': torch.ones(1536)}", "the model has no .*bias"),
        ("{'model.layers.1.mlp.up_proj.weight': torch.ones(2000, 576)}", r"must have \[1536, 576"),
        ("{'lm_head.weight': torch.ones(49152, 576, dtype=torch.bfloat16)}", "tied"),
    ],
)
def test_a_bad_update_is_refused_whole(smol, trainer, tensors, cause):
    before = weights()[0]["version"]
    with pytest.raises(ValueError, match=cause):
        trainer(f"publish(bad | {tensors})")
    assert weights()[0]["version"] == before
    assert smol.tokens(LONG_PROMPT, 12) == right()


def test_an_update_for_an_unknown_model_names_the_known_ones(smol, trainer):
    with pytest.raises(FileNotFoundError, match=r"'gpt'; there are: .*/smol"):
        trainer("carpool.vllm.publish('gpt', bad)")


def test_kill_9_of_the_daemon_in_mid_stream_and_asleep(smol, gpt, daemon, rival):
    rival("take(); give()")
    with Stream(smol) as stream:
        daemon.crash()
        tokens = stream.first(24)
    assert tokens == right(count=24)
    assert answer(gpt) == (right(DISTILGPT2), 0)
    rival("take(); give()")
    assert answer(smol) == (right(), 0)


def test_after_kill_9_replicas_attach_without_the_checkpoint_and_follow_updates(
    smol, trainer, rival, home
):
    smol.kill()
    assert smol.process.returncode == -signal.SIGKILL
    (home / "smol" / "model.safetensors").unlink()
    rival("take(); give()")  # nobody holds the weights, and they leave the pool all the same
    smol.start()
    replica = serve(home / "smol", "replica", "--max-model-len", "512")
    try:
        with ThreadPoolExecutor() as pool:
            both = [smol.wait(), replica.wait()]
            assert all("Carpool attached to 513 MiB" in each.log for each in both)
            assert [each["attached"] for each in weights()] == [2]
            assert list(pool.map(answer, both)) == [(right(), 0)] * 2

            trainer("publish(bad)")
            assert list(pool.map(answer, both)) == [(smol.damaged_answer, 0)] * 2

            names = trainer("[*good, 'lm_head.weight']")
            random.Random(0).shuffle(names)
            trainer("tied = good | {'lm_head.weight': good['model.embed_tokens.weight']}")
            trainer("publish({name: tied[name] for name in names})", names=names)
            assert list(pool.map(answer, both)) == [(right(), 0)] * 2
    finally:
        replica.kill()
        print(replica.log)
    assert "outcome" in command("ls")
    trainer("carpool.vllm.remove(folder)")
    assert listing("ls") == []
