"""Asks the daemon which models are asleep."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

import carpool

COMMAND = Path(carpool.__file__).parent / "bin" / "carpool"
TIMEOUT = 2


def _state_of(groups: list[dict[str, Any]]) -> str:
    """A server also has a small group for updates."""
    model = max(groups, key=lambda group: group["resident"] + group["asleep"])
    return "asleep" if model["asleep"] else "awake"


async def states_by_job() -> dict[str, str]:
    """Each of this user's jobs is "awake" or "asleep". Empty if the daemon does not answer."""
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    ps = await asyncio.create_subprocess_exec(COMMAND, "ps", "--json", stdout=pipe, stderr=nowhere)
    try:
        listing, _ = await asyncio.wait_for(ps.communicate(), TIMEOUT)
    except TimeoutError:
        return {}
    finally:
        if ps.returncode is None:
            ps.kill()
    rows = [row for row in json.loads(listing or "[]") if row["uid"] == os.geteuid()]
    states = {(row["job"], _state_of(row["groups"])) for row in rows if row["groups"]}
    return dict(sorted(states, reverse=True))  # a job is asleep if any of its ranks is
