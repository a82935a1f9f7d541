"""vLLM's own CUDA worker with the plug-in, on the doubles of the driver, the runtime and NVML."""

import os
import subprocess
from pathlib import Path

import pytest

from cuda_programs import launched
from vllm_servers import environment

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(900), pytest.mark.kinds("cuda")]


def test_it_loads_attaches_sleeps_wakes_hands_over_and_grows(request, device, place, folder):
    variables = environment(
        VLLM_TARGET_DEVICE="cuda",
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        NCCL_SOCKET_IFNAME="lo",
        CARPOOL_VLLM="1",
        PYTHONPATH=os.environ["PYTHONPATH"],
    )
    python = request.config.option.cuda_vllm / "bin" / "python"
    program = Path(__file__).with_name("cuda_engines.py")
    subprocess.check_call([python, program, folder / "model"], env=variables)
    assert any("flash" in name for name in launched())
