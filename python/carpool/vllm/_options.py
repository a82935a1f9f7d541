"""Which of vLLM's options the plug-in refuses, which it sets, and which decide the weights."""

from collections.abc import Callable
from typing import Any

WORKER = "carpool.vllm._worker.Worker"
EXECUTOR = "carpool.vllm._ranks.Executor"
SCHEDULERS = {
    False: "carpool.vllm._scheduler.Scheduler",
    True: "carpool.vllm._scheduler.AsyncScheduler",
}
LOAD_FORMAT = "carpool"  # only while the worker loads its model
_LOAD_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "pt", "dummy")


def _get(config: Any, path: str) -> Any:
    """None for an option that is not set, or that this version of vLLM lacks."""
    for name in path.split("."):
        config = getattr(config, name, None)
    return config


def _only(*allowed: object) -> Callable[[Any], bool]:
    return lambda value: value is None or value in allowed


_ONE_MACHINE = "a server's workers must be processes of one engine, on one machine"
_OUTSIDE = "it keeps part of the model or its cache outside the pool"
_WRITES = "it writes to the weights, which are shared; use carpool.vllm.publish"
_REPLACED = "the plug-in has its own"

# The option, its place in vLLM's configuration, the values that work, and why others do not.
_RULES: list[tuple[str, str, Callable[[Any], bool], str]] = [
    ("--data-parallel-size", "parallel_config.data_parallel_size", _only(1), _ONE_MACHINE),
    ("--nnodes", "parallel_config.nnodes", _only(1), _ONE_MACHINE),
    (
        "--prefill-context-parallel-size",
        "parallel_config.prefill_context_parallel_size",
        _only(1),
        "it supports tensor and pipeline parallelism",
    ),
    (
        "--distributed-executor-backend",
        "parallel_config.distributed_executor_backend",
        _only("uni", "mp", EXECUTOR),
        _ONE_MACHINE,
    ),
    ("--worker-cls", "parallel_config.worker_cls", _only("auto", WORKER), _REPLACED),
    ("--scheduler-cls", "scheduler_config.scheduler_cls", _only(*SCHEDULERS.values()), _REPLACED),
    ("--sleep-mode-backend", "model_config.sleep_mode_backend", _only("cumem"), _REPLACED),
    (
        "--load-format",
        "load_config.load_format",
        _only(*_LOAD_FORMATS, LOAD_FORMAT),
        f"it supports {', '.join(_LOAD_FORMATS)}",
    ),
    ("--enable-lora", "lora_config", _only(), "adapters replace the model's layers"),
    (
        "--speculative-config",
        "speculative_config.method",
        _only("ngram"),
        "a draft model would stay outside the pool; the method ngram needs none",
    ),
    ("--diffusion-config", "diffusion_config", _only(), "it needs another scheduler"),
    ("--enable-eplb", "parallel_config.enable_eplb", _only(False), _WRITES),
    ("--weight-transfer-config", "weight_transfer_config", _only(), _WRITES),
    ("--model-share-config", "model_share_config", _only(), _REPLACED),
    ("--cpu-offload-gb", "offload_config.uva.cpu_offload_gb", _only(0), _OUTSIDE),
    ("--offload-group-size", "offload_config.prefetch.offload_group_size", _only(0), _OUTSIDE),
    ("--kv-offloading-size", "cache_config.kv_offloading_size", _only(), _OUTSIDE),
    (
        "--enable-extensible-kv-cache",
        "cache_config.enable_extensible_kv_cache",
        _only(False),
        _OUTSIDE,
    ),
    (
        "--sleep-mode-offload-cudagraph",
        "model_config.sleep_mode_offload_cudagraph",
        _only(False),
        _OUTSIDE,
    ),
    (
        "--kv-transfer-config",
        "kv_transfer_config.kv_connector",
        _only("CarpoolConnector"),
        "only CarpoolConnector knows when the cache is asleep",
    ),
]


def refuse_unsupported(config: Any) -> None:
    for option, path, works, reason in _RULES:
        if not works(value := _get(config, path)):
            shown = f" {value}" if type(value) in (str, int, float) else ""
            raise ValueError(f"CARPOOL_VLLM=1 does not support {option}{shown}: {reason}")
    if config.kv_transfer_config and config.parallel_config.world_size > 1:
        raise ValueError(
            "CARPOOL_VLLM=1 does not support --kv-transfer-config with tensor or pipeline "
            "parallelism: CarpoolConnector hands over the cache of one worker"
        )


def choose_scheduler(config: Any) -> None:
    """vLLM decides on asynchronous scheduling only after install()."""
    scheduling = config.scheduler_config
    scheduling.scheduler_cls = SCHEDULERS[bool(scheduling.async_scheduling)]


def install(config: Any) -> None:
    """A single worker shares the scheduler's process, where the connector needs it."""
    parallel = config.parallel_config
    parallel.worker_cls = WORKER
    parallel.distributed_executor_backend = "uni" if parallel.world_size == 1 else EXECUTOR
    if hasattr(config.cache_config, "enable_extensible_kv_cache"):
        config.cache_config.enable_extensible_kv_cache = False


_DECIDE_THE_WEIGHTS = (
    "model_config.dtype",
    "model_config.head_dtype",
    "model_config.quantization",
    "model_config.quantization_config",
    "model_config.model_impl",
    "model_config.runner_type",
    "model_config.convert_type",
    "model_config.code_revision",
    "model_config.multimodal_config.limit_per_prompt",
    "model_config.multimodal_config.language_model_only",
    "model_config.multimodal_config.mm_encoder_only",
    "load_config.load_format",
    "load_config.ignore_patterns",
    "load_config.model_loader_extra_config",
    "cache_config.cache_dtype",
    "cache_config.kv_cache_dtype_skip_layers",
    "attention_config.backend",
    "kernel_config.moe_backend",
    "kernel_config.linear_backend",
    "kernel_config.linear_backend_per_quant",
    "parallel_config.enable_expert_parallel",
)


def deciding_the_weights(config: Any) -> dict[str, object]:
    described = config.model_config.hf_config.to_dict()
    model = {name: value for name, value in described.items() if not name.startswith("_")}
    seed = config.model_config.seed if config.load_config.load_format == "dummy" else None
    options = {path: _get(config, path) for path in _DECIDE_THE_WEIGHTS}
    return options | {"model": model, "seed": seed}
