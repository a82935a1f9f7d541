"""Starts templates, has them fork servers, and ends both. _template.py is the other side."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO

from carpool.serve._messages import Failure, say
from carpool.serve._output import Output
from carpool.serve._settings import Model


def template_environment(model: Model, device: str) -> dict[str, str]:
    """All that vLLM may read as it is imported. Models that agree on it share a template."""
    defaults = {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "VLLM_HOST_IP": "127.0.0.1"}
    defaults["GLOO_SOCKET_IFNAME"] = "lo"
    chosen = {name: each for name, each in model.environment.items() if "CARPOOL_" not in name}
    environment = {**defaults, **os.environ, **chosen, "CARPOOL_VLLM": "1", "PYTHONUNBUFFERED": "1"}
    environment.pop("VLLM_API_KEY", None)  # the endpoint checks it
    if device == "host":
        environment["VLLM_TARGET_DEVICE"] = "cpu"
    elif model.device:
        first, visible = int(device.partition(":")[2]), os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(
            visible.split(",")[ordinal].strip() if visible else str(ordinal)
            for ordinal in range(first, first + model.rank_count)
        )
    return environment


def ending_text(status: int | None) -> str:
    if status is not None and status < 0:
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"
    return "has ended" if status is None else f"has exited with status {status}"


class _Channel:
    """The socket to one run of a template."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lock = asyncio.Lock()
        connection.setblocking(False)

    async def receive(self) -> int:
        answer = await asyncio.get_running_loop().sock_recv(self.connection, 64)
        if not answer:
            raise ConnectionError("the template has ended")
        return int(answer)

    async def ask(self, order: dict[str, Any], *fds: int) -> int:
        async with self._lock:
            socket.send_fds(self.connection, [json.dumps(order).encode()], fds)
            return await self.receive()


class Process:
    """A forked server, and the process group that it leads. Closing `lifeline` kills them."""

    def __init__(self, pid: int, channel: _Channel, lifeline: BinaryIO) -> None:
        self.pid, self._channel, self._lifeline = pid, channel, lifeline
        self.ended = asyncio.Event()
        self._pidfd = os.pidfd_open(pid)
        asyncio.get_running_loop().add_reader(self._pidfd, self._notice_end)

    def _notice_end(self) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfd)
        os.close(self._pidfd)
        self.kill()  # what it leaves behind would keep its memory
        self._lifeline.close()
        self.ended.set()

    def ask_to_end(self) -> None:
        if not self.ended.is_set():
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGTERM)

    def kill(self) -> None:
        if not self.ended.is_set():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)

    async def reap(self) -> int | None:
        """Waits for its end. The status is lost if its template has ended first."""
        await self.ended.wait()
        try:
            return await self._channel.ask({"reap": self.pid})
        except OSError:
            return None


class Template:
    """It starts when it is first needed, and again if it has died."""

    def __init__(self, environment: Mapping[str, str], verbose: bool) -> None:
        self.environment, self._verbose = environment, verbose
        self._process: asyncio.subprocess.Process | None = None
        self._channel: _Channel | None = None
        self._preparing = asyncio.Lock()

    async def prepare(self) -> _Channel:
        async with self._preparing:
            if self._process and self._process.returncode is None and self._channel:
                return self._channel
            return await self._start()

    async def _start(self) -> _Channel:
        await self.close()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel, output = _Channel(ours), Output("vLLM", self._verbose)
        with theirs, open(output.fd, "wb") as pipe:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "carpool.serve._template", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=pipe,
                stderr=pipe,
                pass_fds=[theirs.fileno()],
                env=self.environment,
                start_new_session=True,  # Ctrl-C reaches only the supervisor, which ends the rest
            )
        try:
            with output.progress("importing"):
                if await self._channel.receive():
                    say("importing vLLM has started CUDA, so each server must import it again")
        except ConnectionError:
            ending = ending_text(await self._process.wait())
            raise Failure(f"cannot import vLLM: {output.cause() or f'it {ending}'}") from None
        return self._channel

    async def fork(self, words: Sequence[str], environment: Mapping[str, str], fd: int) -> Process:
        """Runs `vllm WORDS...`, with its output going to `fd`."""
        channel = await self.prepare()
        order = {"words": words, "environment": environment}
        theirs, ours = os.pipe()
        with open(theirs, "rb"), contextlib.ExitStack() as on_failure:
            lifeline = on_failure.enter_context(open(ours, "wb"))
            try:
                process = Process(await channel.ask(order, fd, theirs), channel, lifeline)
            except OSError as error:
                raise Failure(f"cannot fork a server: {error}") from None
            on_failure.pop_all()
        return process

    async def close(self) -> None:
        if self._channel:
            self._channel.connection.close()
        if self._process:
            try:
                await asyncio.wait_for(self._process.wait(), 1)
            except TimeoutError:  # it is still importing
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                await self._process.wait()
        self._process = self._channel = None
