"""What the vLLM plug-in refuses, and that it does nothing until it is switched on."""

import json
import math
import os
import subprocess

import pytest

import carpool
from carpool.vllm import _names
from carpool.vllm._settings import Settings
from vllm_servers import SMOL, VLLM, checkpoint, environment


def test_settings_are_read_from_the_environment():
    assert Settings.from_environment({"CARPOOL_VLLM_SLICE": ""}) == Settings()
    given = {"PRIORITY": "High", "SLICE": " inf", "WEIGHTS": "private", "NAME": "Policy"}
    given |= {"CACHE": "Fixed ", "MINIMUM": "1.5 GiB"}
    variables = {f"CARPOOL_VLLM_{name}": value for name, value in given.items()}
    assert Settings.from_environment(variables) == Settings(
        100, math.inf, True, "Policy", False, 3 << 29
    )


@pytest.mark.parametrize(
    "setting",
    [
        "PRIORITY=1.5",
        "PRIORITY=9999999999",
        "SLICE=-1",
        "SLICE=nan",
        "SLICE=2s",
        "WEIGHTS=yes",
        "CACHE=1",
        "MINIMUM=2",
        "MINIMUM=-1G",
        "MINIMUM=10%",
    ],
)
def test_a_bad_setting_is_named(setting):
    name, value = f"CARPOOL_VLLM_{setting}".split("=")
    with pytest.raises(ValueError, match=f"^{name} must be .*, not '{value}'$"):
        Settings.from_environment({name: value})


def test_a_model_has_one_name_however_it_is_given(folder):
    snapshot = folder / "models--some--model" / "snapshots" / ("ab" * 20)
    snapshot.mkdir(parents=True)
    (folder / "link").symlink_to(snapshot)
    names = {_names.model_prefix(each) for each in ("some/model", snapshot, f"{folder}/link/")}
    assert names == {"vllm/some/model"}
    long = [_names.model_prefix(first + "é" * 200) for first in "ab"]
    assert long[0] != long[1]
    carpool.publish(_names.outcome_note(long[0] + "/0123456789ab" * 2, "0123456789ab"), {})


def test_a_checkpoint_that_is_written_again_gets_another_name(folder):
    def name():
        return _names.checkpoint_prefix("vllm/model", folder)

    (folder / "model.safetensors").write_bytes(b"old")
    os.utime(folder / "model.safetensors", (1, 1))
    old = name()
    (folder / "README.md").touch()
    assert name() == old
    (folder / "model.safetensors").write_bytes(b"new")
    assert name() != old


_PROBE = """
import json, os, sys
import vllm
from vllm.engine.arg_utils import EngineArgs
from carpool.vllm import _internals, _names, _options, _plugin

def outcome(function, *arguments):
    try:
        return function(*arguments)
    except Exception as error:
        return str(error)

def configure(**options):
    return EngineArgs(model=sys.argv[1], **options).create_engine_config()

def worker(options={}):
    return configure(**options).parallel_config.worker_cls

def key(**options):
    return _names.digest(_options.deciding_the_weights(configure(**options)))

found = {"off": worker()}
os.environ["CARPOOL_VLLM"] = "1"
real = vllm.__version__
for vllm.__version__ in ("0.32.1", "0.37.0rc1", real):
    found[vllm.__version__] = outcome(_plugin.register)
found["on"] = worker()
found |= {name: outcome(worker, options) for name, options in json.loads(sys.argv[2]).items()}
found["same"] = [key(), key(max_model_len=99, served_model_name="other", seed=7)]
found["other"] = [key(dtype="float32"), key(hf_overrides={"num_hidden_layers": 2})]
import vllm.model_executor.utils
_internals.check_names()
del vllm.model_executor.utils.weights_already_processed
found["missing"] = outcome(_internals.check_names)
with open(sys.argv[3], "w") as file:
    json.dump(found, file)
"""

REFUSED = {
    "--kv-transfer-config with tensor or pipeline parallelism": {
        "tensor_parallel_size": 3,
        "kv_transfer_config": {"kv_connector": "CarpoolConnector", "kv_role": "kv_both"},
    },
    "--data-parallel-size 2": {"data_parallel_size": 2},
    "--distributed-executor-backend external_launcher": {
        "distributed_executor_backend": "external_launcher"
    },
    "--worker-cls my.Worker": {"worker_cls": "my.Worker"},
    "--scheduler-cls my.Scheduler": {"scheduler_cls": "my.Scheduler"},
    "--load-format tensorizer": {"load_format": "tensorizer"},
    "--enable-lora": {"enable_lora": True},
    "--diffusion-config": {"diffusion_config": {"canvas_length": 8}},
    "--cpu-offload-gb 1.0": {"cpu_offload_gb": 1},
    "--offload-group-size 2": {"offload_group_size": 2},
    "--kv-offloading-size 1.0": {"kv_offloading_size": 1},
    "--weight-transfer-config": {"weight_transfer_config": {"backend": "nccl"}},
    "--kv-transfer-config ExampleConnector": {
        "kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    },
}


@pytest.mark.vllm
@pytest.mark.timeout(600)
def test_the_plug_in_is_inert_until_switched_on_and_then_refuses_by_name(folder):
    arguments = checkpoint(SMOL), json.dumps(REFUSED), folder / "found"
    subprocess.check_call([VLLM / "bin" / "python", "-c", _PROBE, *arguments], env=environment())
    found = json.loads((folder / "found").read_text())
    assert found["off"] == "vllm.v1.worker.cpu_worker.CPUWorker"
    assert found["on"] == "carpool.vllm._worker.Worker"
    for version in ("0.32.1", "0.37.0rc1"):
        assert found[version] == f"CARPOOL_VLLM=1 supports vLLM 0.33 to 0.36, and this is {version}"
    assert "needs vllm.model_executor.utils.weights_already_processed" in found["missing"]
    assert len(set(found["same"])) == 1 and len({*found["same"], *found["other"]}) == 3
    for option in REFUSED:
        assert f"CARPOOL_VLLM=1 does not support {option}: " in found[option]
