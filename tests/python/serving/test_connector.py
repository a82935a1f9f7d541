"""CarpoolConnector between real vLLM servers, whose tokens must equal a stock server's.

`prefill` and `decode` take turns in one pool. `plain` has no plug-in, and fetches over TCP."""

import json
import os
import re
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import carpool
from hosts import FAR, Hosts, shell
from support import MIB, Daemon, command, eventually, listing
from vllm_servers import (
    DISTILGPT2,
    LONG_PROMPT,
    Server,
    checkpoint,
    shared_daemon,
    stock,
    stock_tokens,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

COUNT = 12
POOL, ROOM_FOR_ONE = 1000 * MIB, 500 * MIB
PATIENT = {"expiry": 600, "timeout": 120}
AGAIN = "Computing a prompt again"


@pytest.fixture(scope="module", autouse=True)
def daemon():
    with shared_daemon(POOL) as running:
        yield running


def serve(role, cache, settings, **variables):
    transfer = {"kv_connector": "CarpoolConnector", "kv_role": role}
    transfer["kv_connector_extra_config"] = settings
    options = "--kv-transfer-config", json.dumps(transfer), "--kv-cache-memory-bytes", cache
    return Server(checkpoint(DISTILGPT2), *options, "--enable-prompt-tokens-details", **variables)


@pytest.fixture(scope="module")
def servers(daemon):
    """Each has a cache of another size, and weights of its own."""

    def taking_turns(job):
        return {"CARPOOL_VLLM": "1", "CARPOOL_JOB": job, "CARPOOL_VLLM_NAME": job}

    stock(DISTILGPT2)
    over_tcp = {"transport": "tcp", "expiry": 1, "timeout": 120}
    started = [
        serve("kv_producer", "60M", PATIENT | {"listen": "127.0.0.1:0"}, **taking_turns("prefill")),
        serve("kv_consumer", "70M", PATIENT, **taking_turns("decode")),
        serve("kv_both", "50M", over_tcp, VLLM_ENABLE_V1_MULTIPROCESSING="0"),
    ]
    try:
        yield [each.wait() for each in started]
    finally:
        for each in started:
            each.kill()


@pytest.fixture
def prefill(servers):
    return servers[0]


@pytest.fixture
def decode(servers):
    return servers[1]


@pytest.fixture
def plain(servers):
    return servers[2]


def offer(server, prompt=LONG_PROMPT):
    """Gives the body for the second server. A new salt keeps the prefix caches out of it."""
    body = {"cache_salt": secrets.token_hex(8)}
    asking = body | {"kv_transfer_params": {"do_remote_decode": True}}
    params = server.complete(prompt, 1, extra_body=asking).kv_transfer_params
    params.pop("remote_prefill_cached_tokens", None)  # or usage would tell of the first server
    return body | {"kv_transfer_params": params}


def check_taken(server, body):
    warnings = server.log.count(AGAIN)
    answer = server.complete(LONG_PROMPT, COUNT, extra_body=body)
    assert answer.choices[0].token_ids == stock_tokens(DISTILGPT2, LONG_PROMPT, COUNT)
    assert server.log.count(AGAIN) == warnings, server.log[-2000:]
    assert answer.usage.prompt_tokens_details.cached_tokens >= answer.usage.prompt_tokens - 1


def check_recomputed(server, body, why):
    seen = len(server.log)
    answer = server.complete(LONG_PROMPT, COUNT, extra_body=body)
    assert answer.choices[0].token_ids == stock_tokens(DISTILGPT2, LONG_PROMPT, COUNT)
    assert re.search(f"{AGAIN}.*{why}", server.log[seen:])


def holds_blocks(server):
    return server.metric("kv_cache_usage_perc") > 0


def is_asleep(job):
    return any(row["asleep"] for row in listing("ps") if row["job"] == job)


def test_a_cache_is_handed_over_and_an_offer_is_taken_once(prefill, decode):
    check_taken(decode, body := offer(prefill))
    eventually(lambda: not holds_blocks(prefill))
    check_recomputed(decode, body, "has expired, or has been taken")


def test_only_what_the_prefix_cache_lacks_is_fetched(prefill, decode):
    body = offer(prefill)
    decode.complete(LONG_PROMPT[:-20], 1, extra_body={"cache_salt": body["cache_salt"]})
    check_taken(decode, body)


def test_many_are_handed_over_at_once(prefill, decode):
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: check_taken(decode, offer(prefill)), range(16)))


def test_over_tcp_to_a_server_without_the_plug_in(prefill, plain):
    check_taken(plain, offer(prefill))


def test_a_sleeping_server_hands_over_without_waking(prefill, decode, plain):
    bodies = offer(prefill), offer(prefill)
    command("sleep", "prefill")
    check_taken(decode, bodies[0])
    check_taken(plain, bodies[1])
    assert is_asleep("prefill")


def test_the_two_sides_may_take_turns_with_each_other(prefill, decode):
    ballast = carpool.Group("ballast")
    for job in ("prefill", "decode"):
        command("sleep", job)
    with ballast.alloc(POOL - ROOM_FOR_ONE, on_sleep="discard"):
        for _ in range(2):
            body = offer(prefill)
            assert is_asleep("decode")
            check_taken(decode, body)
            assert is_asleep("prefill")
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda _: check_taken(decode, offer(prefill)), range(8)))
    ballast.sleep()


def test_a_prefill_server_with_a_backlog_gives_way(prefill):
    def waiting():
        return prefill.metric("num_requests_waiting")

    asking = {"kv_transfer_params": {"do_remote_decode": True}}
    with ThreadPoolExecutor(1) as threads:
        backlog = threads.submit(prefill.complete, ["A ferry"] * 200, 1, extra_body=asking)
        eventually(lambda: 0 < waiting() < 170)
        rival = carpool.Group("rival", priority=1)
        with rival.turn(120), rival.alloc(POOL - 16 * MIB, on_sleep="discard"):
            assert waiting() > 0
        assert len(backlog.result().choices) == 200


def test_blocks_that_nobody_fetches_expire(plain, decode):
    """Together these offers are larger than the cache, so the last need the first one's blocks."""
    bodies = [offer(plain) for _ in range(8)]
    eventually(lambda: plain.log.count("nobody fetched it") == len(bodies))
    check_recomputed(decode, bodies[0], "has expired")


def test_an_offer_of_another_prompt_is_not_used(prefill, decode):
    check_recomputed(decode, offer(prefill, prompt=LONG_PROMPT.replace("ferry", "boat")), "another")
    body = offer(prefill)
    body["kv_transfer_params"]["carpool"]["blocks"].reverse()
    check_recomputed(decode, body, "another")


@pytest.mark.parametrize("junk", ["text", {}, {"ticket": "2", "blocks": None}])
def test_a_damaged_offer_is_not_used(decode, junk):
    check_recomputed(decode, {"kv_transfer_params": {"carpool": junk}}, "offer is bad")


def test_a_stopped_peer_holds_up_no_step_and_a_dead_one_leads_to_a_recompute(prefill, decode):
    first, second = offer(prefill), offer(prefill)
    command("sleep", "prefill")  # blocks that are not parked can be read from a stopped server
    os.killpg(prefill.process.pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as threads:
        stuck = threads.submit(check_recomputed, decode, first, "cannot be fetched")
        eventually(lambda: holds_blocks(decode))
        assert decode.tokens(LONG_PROMPT, COUNT) == stock_tokens(DISTILGPT2, LONG_PROMPT, COUNT)
        assert not stuck.done()
        prefill.kill()
        stuck.result()
    check_recomputed(decode, second, "cannot be fetched")


def test_between_two_hosts_until_their_cable_is_cut(spawn, folder):
    """Each host has a daemon of its own."""
    hosts, socket = Hosts(spawn), str(folder / "socket")
    other = Daemon("--pool", f"host={POOL}", prefix=hosts.on(hosts.far), CARPOOL_SOCKET=socket)
    on_far = {"prefix": hosts.on(hosts.far), "CARPOOL_VLLM": "1", "CARPOOL_SOCKET": socket}
    far = serve("kv_producer", "60M", PATIENT | {"listen": f"{FAR}:0", "encrypt": True}, **on_far)
    on_near = {"prefix": hosts.on(hosts.near), "CARPOOL_VLLM": "1", "CARPOOL_ENCRYPT": "1"}
    near = serve("kv_consumer", "70M", {"timeout": 15}, **on_near)
    try:
        far.wait(), near.wait()
        check_taken(near, offer(far))
        assert f" {FAR}:" in shell(hosts.near, "ss -Htn state established")
        body = offer(far)
        hosts.cut()
        check_recomputed(near, body, "cannot be fetched")
        hosts.mend()
        check_taken(near, offer(far))
    finally:
        far.kill(), near.kill(), other.end()
