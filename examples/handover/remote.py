"""Decode on another host. Notifications carry what a pipe does between processes on one."""

import json
from typing import Any

import carpool
import workers
from gpt2 import Config


class Link:
    def __init__(self, engine: carpool.TransferEngine, peer: carpool.Peer) -> None:
        self.engine, self.peer = engine, peer

    def send(self, message: Any) -> None:
        self.peer.notify(json.dumps(message).encode()).wait()

    def recv(self) -> Any:
        message = json.loads(workers.next_notification(self.engine, workers.PATIENCE).data)
        if isinstance(message, str):
            raise ValueError(f"on the other host: {message}")
        return message


def ask(address: str, job: workers.Job) -> Link:
    engine = carpool.TransferEngine()
    link = Link(engine, engine.connect(address))
    link.send({"prompt": job.prompt, "length": job.length, "config": repr(job.config)})
    return link


def serve(address: str, segment: str, config: Config) -> None:
    """One request."""
    with carpool.TransferEngine(address) as engine:
        print(f"On the other host, run: scripts/demo --decode-at {engine.address}", flush=True)
        asked = workers.next_notification(engine, None)
        link, fields = Link(engine, asked.peer), json.loads(asked.data)
        if fields["config"] != repr(config):
            link.send(problem := f"the models differ: {config} and {fields['config']}")
            raise ValueError(problem)
        workers.decode(
            workers.Job(segment, config, fields["prompt"], fields["length"]), link, engine
        )
    print(f"Decoded {fields['length'] - len(fields['prompt'])} tokens.")
