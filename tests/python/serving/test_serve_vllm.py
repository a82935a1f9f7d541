"""`carpool serve` on real vLLM, through the openai client. One command serves three models from a
pool that fits the largest or the other two, for all of these tests but the last three."""

import contextlib
import json
import os
import re
import resource
import select
import signal
import socket
import stat
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import openai
import pytest

import carpool
import carpool.vllm
from support import MIB, command, eventually, kill_process, listing
from vllm_servers import (
    DISTILGPT2,
    LONG_PROMPT,
    OPTIONS,
    SMOL,
    VLLM,
    checkpoint,
    client_for,
    complete,
    environment,
    shared_daemon,
    stock,
    stock_tokens,
)

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900)]

KEY = "sesame"
MODELS = {"smol": SMOL, "distil": DISTILGPT2, "urgent": DISTILGPT2}
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = "The best way to share a car is"
CHAT = {"messages": [{"role": "user", "content": "Où est Köln?"}]}
FILE = f"""
api_key = "{KEY}"
max_request = "1M"

[models.smol]
model = "{SMOL}"
options = "--kv-cache-memory-bytes 96M"
environment = {{ CARPOOL_VLLM_CACHE = "fixed" }}

[models.distil]
model = "{DISTILGPT2}"

[models.urgent]
model = "./urgent"
environment = {{ CARPOOL_VLLM_MINIMUM = "16M" }}
priority = "high"
"""


def children_of(pid):
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for each in lists for child in each.read_text().split()]


def descendants_of(pid):
    return [each for child in children_of(pid) for each in (child, *descendants_of(child))]


class Serve:
    def __init__(self, folder, *arguments):
        self.folder, self._log = folder, tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [VLLM / "bin" / "carpool", "serve", "--port=0", *arguments, "--", *OPTIONS],
            stderr=self._log,
            env=environment(TMPDIR=str(folder)),
            process_group=0,
        )
        self.address = self.wait_for(r"listening at (\S+)/v1")[1]
        self.client = client_for(self.address, KEY)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def wait_for(self, pattern):
        while not (found := re.search(pattern, self.log)):
            assert self.process.poll() is None, self.log
            time.sleep(0.1)
        return found

    def send(self, path, body=None, key=KEY):
        """Gives the status and the JSON of the answer."""
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            response = urllib.request.urlopen(
                urllib.request.Request(self.address + path, body, headers), timeout=150
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response)

    def tokens(self, model, prompt, count):
        return complete(self.client, model, prompt, count).choices[0].token_ids

    def states(self):
        return {each.id: each.state for each in self.client.models.list()}

    def pid_of(self, model):
        return int(re.findall(rf"{model}: ready .* pid (\d+)", self.log)[-1])

    def metric(self, model, name):
        """From the model's own server, which this user can reach."""
        (path,) = self.folder.glob(f"carpool-serve-*/{list(MODELS).index(model)}.socket")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path))
            connection.sendall(b"GET /metrics HTTP/1.0\r\nHost: localhost\r\n\r\n")
            text = connection.makefile().read()
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)", text, re.MULTILINE)[1])

    def end(self, how):
        """Gives the exit status, once every process under the command has ended too."""
        servers = [self.pid_of(name) for name in self.states()]  # their template may have died
        family = {each for pid in (self.process.pid, *servers) for each in descendants_of(pid)}
        pidfds = [os.pidfd_open(pid) for pid in {*servers, *family}]
        assert pidfds
        os.killpg(self.process.pid, how)
        status = self.process.wait(60)
        for pidfd in pidfds:
            assert select.select([pidfd], [], [], 120)[0]
            os.close(pidfd)
        return status


@pytest.fixture(scope="module", autouse=True)
def daemon():
    with shared_daemon("700M") as running:
        yield running


@pytest.fixture(scope="module")
def home(daemon):
    return daemon.home


@pytest.fixture(scope="module")
def serve(daemon, home):
    stock(SMOL), stock(DISTILGPT2)
    (home / "urgent").mkdir()
    for path in checkpoint(DISTILGPT2).iterdir():
        (home / "urgent" / path.name).symlink_to(path)
    (home / "models.toml").write_text(FILE)
    running = Serve(home, "--config", home / "models.toml")
    try:
        running.early = running.send("/health", key=None)[0], running.states()
        with ThreadPoolExecutor() as threads:
            patient = running.client.with_options(timeout=800)
            early_answer = threads.submit(complete, patient, "urgent", PROMPT, 8)
            running.wait_for("carpool: serving smol, distil, urgent at")
        running.early_tokens = early_answer.result().choices[0].token_ids
        yield running
    finally:
        running.process.terminate()
        running.process.wait()
        print(running.log)


def test_a_request_waits_for_the_start_and_health_says_when_it_is_over(serve):
    assert serve.early == (503, dict.fromkeys(MODELS, "starting"))
    assert serve.early_tokens == stock_tokens(DISTILGPT2, PROMPT, 8)
    assert serve.send("/health", key=None)[0] == 200


def test_every_server_and_engine_is_a_fork_of_one_template(serve):
    def address_of_torch(pid):
        return re.search(r"^(\w+)-.*libtorch_cpu", Path(f"/proc/{pid}/maps").read_text(), re.M)[1]

    (template,) = children_of(serve.process.pid)
    engines = [row["pid"] for row in listing("ps") if row["job"] in MODELS]
    assert len(engines) == 3
    for pid in *engines, *map(serve.pid_of, MODELS):
        assert address_of_torch(pid) == address_of_torch(template)


def test_answers_are_a_stock_servers_across_swaps(serve):
    awake = {"smol": ["smol"], "distil": ["distil"], "urgent": ["distil", "urgent"]}
    for name in [*MODELS, *MODELS]:  # the second time, a cache that was dropped would be hit
        assert serve.tokens(name, LONG_PROMPT, 12) == stock_tokens(MODELS[name], LONG_PROMPT, 12)
        assert [each for each, state in serve.states().items() if state == "awake"] == awake[name]
    (row,) = (row for row in listing("ps") if row["job"] == "urgent")
    assert max(each["minimum"] for each in row["groups"]) == 16 * MIB


def test_chat_is_passed_on_whole_and_as_a_stream(serve):
    request = CHAT | {"max_tokens": 12, "temperature": 0}
    theirs = stock(SMOL).wait().client.chat.completions.create(model="model", **request)
    ours = serve.client.chat.completions.create(model="smol", **request)
    chunks = serve.client.chat.completions.create(model="smol", stream=True, **request)
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert ours.choices[0].message.content == streamed == theirs.choices[0].message.content
    assert ours.model == "smol"


@pytest.mark.parametrize(
    ("path", "request_", "field"),
    [
        ("/tokenize", {"prompt": PROMPT}, "tokens"),
        ("/detokenize", {"tokens": [504, 1450]}, "prompt"),
        ("/v1/messages/count_tokens", CHAT, "input_tokens"),
        ("/v1/messages", CHAT | {"max_tokens": 6, "temperature": 0}, "content"),
        ("/v1/responses", {"input": PROMPT, "max_output_tokens": 16, "temperature": 0}, "output"),
    ],
    ids=lambda value: value if str(value).startswith("/") else "",
)
def test_other_routes_give_a_stock_servers_answer(serve, path, request_, field):
    def without_ids(answer):
        return re.sub(r'"id": "[^"]*"', "", json.dumps(answer[field]))

    theirs = stock(SMOL).wait().request(path, json=request_ | {"model": "model"})
    status, ours = serve.send(path, json.dumps(request_ | {"model": "smol"}).encode())
    assert status == 200 and without_ids(ours) == without_ids(json.loads(theirs))


@pytest.mark.parametrize("rival", ["distil", "urgent"])
def test_a_stream_pauses_for_a_rival_and_goes_on_with_the_same_tokens(serve, rival):
    expected, rivals = stock_tokens(SMOL, PROMPT, 100), stock_tokens(DISTILGPT2, PROMPT, 8)
    before = serve.metric("smol", "generation_tokens_total")
    with complete(serve.client, "smol", PROMPT, 1000, stream=True) as stream:
        tokens = next(stream).choices[0].token_ids
        assert serve.tokens(rival, PROMPT, 8) == rivals
        paused_at = serve.metric("smol", "generation_tokens_total") - before
        assert paused_at < 900
        count = max(100, int(paused_at) + 20)
        while len(tokens) < count:
            tokens += next(stream).choices[0].token_ids
    expected = expected if count == 100 else stock_tokens(SMOL, PROMPT, count)
    assert tokens[:count] == expected
    eventually(lambda: serve.metric("smol", "num_requests_running") == 0)


def test_a_model_of_high_priority_keeps_its_turn(serve):
    with complete(serve.client, "urgent", PROMPT, 200, stream=True) as stream:
        next(stream)
        assert serve.tokens("smol", PROMPT, 1) == stock_tokens(SMOL, PROMPT, 100)[:1]
        assert serve.metric("urgent", "num_requests_running") == 0
        assert list(stream)[-1].choices[0].finish_reason == "length"


@pytest.mark.parametrize("stream", [True, False], ids=["stream", "whole"])
def test_a_client_that_leaves_cancels_its_request(serve, stream):
    before = serve.metric("smol", "generation_tokens_total")
    request = {"model": "smol", "prompt": "a", "max_tokens": 1000, "ignore_eos": True}
    body = json.dumps({**request, "stream": stream})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
    with socket.create_connection(("127.0.0.1", serve.address.rpartition(":")[2])) as connection:
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        eventually(lambda: serve.metric("smol", "num_requests_running") == 1)
    eventually(lambda: serve.metric("smol", "num_requests_running") == 0)
    assert serve.metric("smol", "generation_tokens_total") - before < 900


def test_the_key_is_needed(serve):
    for key in None, "wrong", KEY[:-1], "sésame":
        for path, body in ("/v1/models", None), ("/v1/completions", b"{}"), ("/tokenize", b"{}"):
            status, answer = serve.send(path, body, key)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    with pytest.raises(openai.AuthenticationError):
        client_for(serve.address).models.list()


def test_no_server_can_be_reached_around_the_key(serve):
    """Each API server listens on nothing but a socket in a private folder."""
    (folder,) = serve.folder.glob("carpool-serve-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert len(list(folder.glob("*.socket"))) == 3
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    listeners = {f"socket:[{row[9]}]": row[1].partition(":")[0] for row in rows if row[3] == "0A"}

    def addresses_of(pid):
        fds = {os.path.basename(os.path.realpath(fd)) for fd in Path(f"/proc/{pid}/fd").iterdir()}
        return {listeners[fd] for fd in fds if fd in listeners}

    loopback = "0100007F"
    assert addresses_of(serve.process.pid) == {loopback}
    assert [addresses_of(serve.pid_of(name)) for name in MODELS] == [set()] * 3
    assert all(addresses_of(pid) <= {loopback} for pid in descendants_of(serve.process.pid))


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", b'{"model": "gpt-9"}', 404, '"gpt-9"; try smol, distil, urgent'),
        ("/v1/models/gpt-9", None, 404, 'there is no model "gpt-9"'),
        ("/v1/completions", b'{"prompt": "a"}', 400, 'must have a "model"'),
        ("/v1/completions", b'{"model": ["smol"]}', 400, 'must have a "model"'),
        ("/v1/completions", b'{"model": ', 400, "not JSON"),
        ("/v1/completions", b"[" * 100_000, 400, "not JSON"),
        ("/v1/completions", b"[]", 400, "must be a JSON object"),
        ("/v1/completions", b"{}".ljust(2**20), 400, 'must have a "model"'),
        ("/v1/completions", b"{}".ljust(2**20 + 1), 413, "larger than 1 MiB; see --max-request"),
        ("/v1/completions", [b" " * 2**19] * 3, 413, "larger than 1 MiB"),  # with no length
        ("/v1/completions", None, 405, "GET /v1/completions is not served"),
        ("/sleep", b'{"model": "smol"}', 404, "POST /sleep is not served"),
        ("/v1/completions", b'{"model": "smol", "prompt": "a", "max_tokens": 9999}', 400, "1024"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_explained(serve, path, body, status, words):
    given, answer = serve.send(path, body)
    assert given == status and words in answer["error"]["message"]


def test_an_endpoint_that_is_out_of_fds_says_so_and_kills_no_server(serve):
    pid, headers = serve.process.pid, {"Authorization": f"Bearer {KEY}"}
    with contextlib.closing(HTTPConnection(serve.address.removeprefix("http://"))) as connection:
        connection.request("GET", "/health")
        connection.getresponse().read()
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            connection.request("POST", "/tokenize", '{"model": "smol", "prompt": "a"}', headers)
            response = connection.getresponse()
            assert response.status == 503 and b"Too many open files" in response.read()
        finally:
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    assert "its server" not in serve.log


def test_a_killed_server_ends_its_stream_and_is_restarted(serve):
    with complete(serve.client, "smol", PROMPT, 1000, stream=True) as stream:
        next(stream)
        engines = children_of(serve.pid_of("smol"))
        kill_process(serve.pid_of("smol"))
        with pytest.raises(openai.APIError, match='the server of "smol" ended'):
            list(stream)
    assert serve.send("/health")[0] == 503
    assert serve.tokens("distil", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)
    assert serve.tokens("smol", LONG_PROMPT, 12) == stock_tokens(SMOL, LONG_PROMPT, 12)
    assert serve.client.models.retrieve("smol").restarts == 1
    assert engines and not set(engines) & {row["pid"] for row in listing("ps")}


def test_a_request_outlives_its_engine(serve):
    expected = stock_tokens(DISTILGPT2, PROMPT, 100)
    (engine,) = (row["pid"] for row in listing("ps") if row["job"] == "distil")
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(serve.tokens, "distil", PROMPT, 100)
        eventually(lambda: answer.done() or serve.metric("distil", "num_requests_running") == 1)
        kill_process(engine)
        assert answer.result() == expected
    assert serve.tokens("distil", PROMPT, 8) == expected[:8]
    assert serve.client.models.retrieve("distil").restarts == 1


def test_a_failed_restart_is_reported_and_tried_again(serve):
    config = serve.folder / "urgent" / "config.json"
    config.rename(serve.folder / "config.json")
    kill_process(serve.pid_of("urgent"))
    try:
        with pytest.raises(openai.InternalServerError, match=r'start "urgent".*config\.json'):
            serve.tokens("urgent", PROMPT, 8)
        assert serve.states()["urgent"] == "failed"
    finally:
        (serve.folder / "config.json").rename(config)
    serve.wait_for(r"(?s)trying again.*urgent: ready")
    assert serve.tokens("urgent", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)


def test_a_restart_that_waits_for_room_does_not_hold_up_a_higher_priority(serve):
    starts, rival = serve.log.count("smol: starting\n"), carpool.Group("rival", priority=50)
    with rival.turn(120), rival.alloc(200 * MIB, on_sleep="discard"):  # smol cannot fit beside it
        kill_process(serve.pid_of("smol"))
        eventually(lambda: serve.log.count("smol: starting\n") > starts)
        kill_process(serve.pid_of("urgent"))
        assert serve.tokens("urgent", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)
        assert serve.states()["smol"] == "restarting"
    assert serve.tokens("smol", PROMPT, 100) == stock_tokens(SMOL, PROMPT, 100)


def test_answers_are_the_same_across_a_kill_of_the_daemon(serve, daemon):
    expected, restarts = stock_tokens(SMOL, PROMPT, 100), serve.log.count("its server")
    with complete(serve.client, "smol", PROMPT, 100, stream=True) as stream:
        tokens = next(stream).choices[0].token_ids
        daemon.crash()
        assert serve.tokens("distil", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)
        assert (
            tokens + [each for chunk in stream for each in chunk.choices[0].token_ids] == expected
        )
    assert serve.tokens("urgent", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)
    assert serve.log.count("its server") == restarts


def test_servers_outlive_their_template_and_a_restart_makes_another(serve):
    (template,) = children_of(serve.process.pid)
    kill_process(template)
    assert serve.tokens("smol", PROMPT, 100) == stock_tokens(SMOL, PROMPT, 100)
    kill_process(serve.pid_of("distil"))
    assert serve.tokens("distil", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)
    assert children_of(children_of(serve.process.pid)[0]) == [serve.pid_of("distil")]


def test_ctrl_c_ends_every_process(serve):
    with complete(serve.client, "smol", PROMPT, 1000, stream=True) as stream:
        next(stream)
        assert serve.end(signal.SIGINT) == 0
    assert not list(serve.folder.glob("carpool-serve-*"))
    assert "Traceback" not in serve.log.partition("ending the servers")[2]
    assert SMOL in command("ls")


def test_an_encoder_is_served_and_kill_9_of_the_command_ends_every_process(home):
    """Its server has outlived a template, which would otherwise be the one to end it."""
    (home / "encoder.toml").write_text(
        f'[models.mini]\nmodel = "{MINILM}"\noptions = "--max-model-len 256"'
    )
    served = Serve(home, "--config", home / "encoder.toml")
    try:
        texts = ["A shared car.", "We share a car.", "Taxes are due in April."]
        first = served.client.embeddings.create(model="mini", input=texts).data
        command("sleep", "mini")
        assert served.client.embeddings.create(model="mini", input=texts).data == first
        near, far = (np.dot(first[0].embedding, each.embedding) for each in first[1:])
        assert near > 0.7 and far < 0.2
        body = json.dumps({"query": texts[0], "documents": [texts[2], texts[1]]}).encode()
        for path in "/rerank", "/v1/rerank":
            assert [each["index"] for each in served.send(path, body)[1]["results"]] == [1, 0]
        kill_process(*children_of(served.process.pid))
        assert served.end(signal.SIGKILL) == -signal.SIGKILL
    finally:
        served.process.kill()
        print(served.log)


@pytest.mark.parametrize("cache", ["1G", "48M --pipeline-parallel-size 2"])
def test_a_first_start_that_fails_ends_the_command_with_the_reason(home, cache):
    """These weights fit, so only the server finds that they do not fit with their cache."""
    options = f"--kv-cache-memory-bytes {cache}"
    (home / "large.toml").write_text(f'[models."{SMOL}"]\noptions = "{options}"')
    failing = Serve(home, "--config", home / "large.toml")
    try:
        assert failing.process.wait(800) == 1
    finally:
        failing.process.kill()
    assert re.search(
        rf'cannot start "{SMOL}": MemoryError: .*700 MiB', failing.log.splitlines()[-1]
    )
    eventually(lambda: SMOL not in {row["job"] for row in listing("ps")})


def test_models_of_two_ranks_each_take_turns(home, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # a divided vocabulary is otherwise compiled
    monkeypatch.setenv("CARPOOL_VLLM_SLICE", "0.2")
    (home / "ranks.toml").write_text(f"""
options = "--kv-cache-memory-bytes 32M"
models.tensor = {{ model = "{DISTILGPT2}", options = "--tensor-parallel-size 2" }}
models.pipeline = {{ model = "{SMOL}", options = "-pp 2" }}
""")
    serve, models = Serve(home, "--config", home / "ranks.toml"), {"tensor": DISTILGPT2}
    models["pipeline"] = SMOL
    try:
        serve.wait_for("carpool: serving")
        for name in *models, *models:
            assert serve.tokens(name, LONG_PROMPT, 8) == stock_tokens(models[name], LONG_PROMPT, 8)
            assert serve.states() == dict.fromkeys(models, "asleep") | {name: "awake"}
        assert [row["job"] for row in listing("ps")].count("tensor") == 2

        stream = complete(serve.client, "pipeline", LONG_PROMPT, 60, stream=True)
        tokens = next(stream).choices[0].token_ids
        assert serve.tokens("tensor", PROMPT, 8) == stock_tokens(DISTILGPT2, PROMPT, 8)
        tokens += [token for chunk in stream for token in chunk.choices[0].token_ids]
        assert tokens == stock_tokens(SMOL, LONG_PROMPT, 60)
        assert serve.states() == {"tensor": "asleep", "pipeline": "awake"}  # it had given way

        with pytest.raises(ValueError, match="parallelism takes no updates"):
            carpool.vllm.publish(DISTILGPT2, {"transformer.ln_f.bias": np.zeros(768, np.float32)})
    finally:
        serve.process.terminate()
        serve.process.wait()
        print(serve.log)
