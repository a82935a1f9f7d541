"""Every use of a name of vLLM's that is not part of its documented interface.

A server checks all of them before it answers: NAMES when its worker is made, and the attributes of
the worker and the scheduler as soon as they exist. vLLM's modules are imported on first use."""

import contextlib
import copy
import importlib
import itertools
import operator
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

OLDEST, NEWEST = (0, 33), (0, 36)

_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector.v1.base"
NAMES = {
    "cpu_worker": "vllm.v1.worker.cpu_worker:CPUWorker",
    "cuda_worker": "vllm.v1.worker.gpu_worker:Worker",
    "pool_context": "vllm.v1.worker.gpu_worker:Worker._maybe_get_memory_pool_context",
    "executor": "vllm.v1.executor.multiproc_executor:MultiprocExecutor",
    "scheduler": "vllm.v1.core.sched.scheduler:Scheduler",
    "async_scheduler": "vllm.v1.core.sched.async_scheduler:AsyncScheduler",
    "has_requests": "vllm.v1.core.sched.scheduler:Scheduler.has_requests",
    "set_pause_state": "vllm.v1.core.sched.scheduler:Scheduler.set_pause_state",
    "paused": "vllm.v1.core.sched.interface:PauseState.PAUSED_ALL",
    "failed": "vllm.v1.request:RequestStatus.FINISHED_ERROR",
    "running": "vllm.v1.request:RequestStatus.RUNNING",
    "fetching": "vllm.v1.request:RequestStatus.WAITING_FOR_REMOTE_KVS",
    "hash_blocks": "vllm.v1.request:Request.update_block_hashes",
    "output": "vllm.v1.engine:EngineCoreOutput",
    "outputs": "vllm.v1.engine:EngineCoreOutputs",
    "request_error": "vllm.outputs:RequestError",
    "base_loader": "vllm.model_executor.model_loader.base_loader:BaseModelLoader",
    "get_loader": "vllm.model_executor.model_loader:get_model_loader",
    "register_loader": "vllm.model_executor.model_loader:register_model_loader",
    "process": "vllm.model_executor.model_loader.utils:process_weights_after_loading",
    "already_processed": "vllm.model_executor.utils:weights_already_processed",
    "quant_method": "vllm.model_executor.layers.quantization.base_config:QuantizeMethodBase",
    "plain_linear": "vllm.model_executor.layers.linear:UnquantizedLinearMethod",
    "default_dtype": "vllm.utils.torch_utils:set_default_torch_dtype",
    "environment": "vllm.envs:compile_factors",
    "connector": f"{_CONNECTORS}:KVConnectorBase_V1",
    "connector_metadata": f"{_CONNECTORS}:KVConnectorMetadata",
    "transfer_results": f"{_CONNECTORS}:KVConnectorTransferResults",
}
WORKER_ATTRIBUTES = ("model_runner.kv_caches", "reset_encoder_cache")
SCHEDULER_ATTRIBUTES = (
    "_pause_state",
    "connector",
    "requests",
    "reset_encoder_cache",
    "kv_cache_manager.block_pool.blocks",
    "kv_cache_manager.block_pool.evict_blocks",
    "kv_cache_manager.block_pool.get_num_free_blocks",
    "kv_cache_manager.block_pool.null_block.ref_cnt",
    "kv_cache_manager.block_pool.null_block.is_null",
)
ELASTIC_ATTRIBUTES = (
    "running",
    "waiting.add_request",
    "waiting.remove_request",
    "kv_cache_manager.allocate_slots",
    "kv_cache_manager.coordinator.get_num_blocks_to_allocate",
    "kv_cache_manager.block_pool.get_new_blocks",
    "kv_cache_manager.block_pool.null_block.block_hash",
    "kv_cache_manager.block_pool.free_block_queue.fake_free_list_head.next_free_block",
    "kv_cache_manager.block_pool.free_block_queue.num_free_blocks",
    "kv_cache_manager.block_pool.free_block_queue.prepend_n",
    "kv_cache_manager.block_pool.free_block_queue.remove",
)


def version() -> str:
    return str(importlib.import_module("vllm").__version__)


def check_version() -> None:
    if not OLDEST <= tuple(map(int, re.findall(r"\d+", version())[:2])) <= NEWEST:
        supported = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        raise RuntimeError(f"CARPOOL_VLLM=1 supports vLLM {supported}, and this is {version()}")


def _missing(name: str) -> RuntimeError:
    return RuntimeError(f"CARPOOL_VLLM=1 needs {name}, which vLLM {version()} does not have")


def find(key: str) -> Any:
    module, _, path = NAMES[key].partition(":")
    try:
        return operator.attrgetter(path)(importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise _missing(f"{module}.{path}") from error


def check_names() -> None:
    for key in NAMES:
        if key != "cpu_worker" or is_cpu():  # importing it disables parts of torch.cuda
            find(key)


def check_attributes(owner: object, paths: tuple[str, ...]) -> None:
    for path in paths:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError as error:
            raise _missing(f"{type(owner).__name__}.{path}") from error


# The platform, and the configuration


def _platform() -> Any:
    return importlib.import_module("vllm.platforms").current_platform


def is_cpu() -> bool:
    return bool(_platform().is_cpu())


def extend_platform(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Has each configuration passed to the two functions, around the platform's own changes to it.
    A platform plug-in could do that, but VLLM_TARGET_DEVICE=cpu keeps those from loading."""
    platform = _platform()
    stock: Any = type(platform)
    if not (platform.is_cpu() or platform.is_cuda()):
        raise RuntimeError(f"CARPOOL_VLLM=1 supports the CPU and CUDA, not {stock.__name__}")
    check_attributes(platform, ("check_and_update_config", "is_sleep_mode_available"))

    class CarpoolPlatform(stock):  # type: ignore[misc]
        @classmethod
        def check_and_update_config(cls, vllm_config: Any) -> None:
            if vllm_config.model_config is None:  # vLLM makes empty ones for their defaults
                return stock.check_and_update_config(vllm_config)  # type: ignore[no-any-return]
            before(vllm_config)
            stock.check_and_update_config(vllm_config)
            after(vllm_config)

        def is_sleep_mode_available(self) -> bool:
            return True

    if stock.__name__ != CarpoolPlatform.__name__:
        platform.__class__ = CarpoolPlatform


def register_connector(name: str, module: str) -> None:
    factory = importlib.import_module("vllm.distributed.kv_transfer.kv_connector.factory")
    with contextlib.suppress(ValueError):  # it is already registered
        factory.KVConnectorFactory.register_connector(name, module, name)


def current_config(config: Any) -> AbstractContextManager[Any]:
    return importlib.import_module("vllm.config").set_current_vllm_config(config)  # type: ignore[no-any-return]


# The worker


def worker_base() -> Any:
    """The platform's worker, which allocates in the contexts that allocation_context(tag) gives."""

    class StockWorker(find("cpu_worker" if is_cpu() else "cuda_worker")):  # type: ignore[misc]
        def _maybe_get_memory_pool_context(self, tag: str) -> Any:
            return self.allocation_context(tag)

    return StockWorker


def cache_layers(worker: Any) -> list[Any]:
    check_attributes(worker, WORKER_ATTRIBUTES)
    return list(worker.model_runner.kv_caches)


def finish_pipeline_stage(worker: Any) -> None:
    """A stage gets the buffers for its input in the warm-up, which the CPU leaves out when it does
    not compile. vLLM's first request would then fail."""
    runner = worker.model_runner
    is_later_stage = worker.rank >= worker.parallel_config.tensor_parallel_size
    if is_cpu() and is_later_stage and getattr(runner, "intermediate_tensors", ()) is None:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, worker.model_config.dtype, worker.device
        )


def cache_size(kv_cache_config: Any) -> int:
    return max((int(each.size) for each in kv_cache_config.kv_cache_tensors), default=0)


def why_not_elastic(config: Any) -> str | None:
    if config.model_config.is_hybrid or config.model_config.is_attention_free:
        return "the model has layers other than attention"
    if (dtype := config.cache_config.cache_dtype).endswith("_per_token_head"):
        return f"vLLM writes to all of a cache of {dtype} as it starts"
    return None


@contextlib.contextmanager
def using_one_block(worker: Any) -> Iterator[None]:
    """The warm-up makes steps of its own, with a block for each of up to --max-num-seqs requests.
    Their results are dropped, so here they all get block 1."""
    stock = worker.execute_model

    def execute_model(step: Any, *arguments: Any, **options: Any) -> Any:
        tables = [each.block_ids for each in step.scheduled_new_reqs]
        tables += filter(None, step.scheduled_cached_reqs.new_block_ids)
        for ids in itertools.chain(*tables):
            ids[:] = [min(each, 1) for each in ids]
        return stock(step, *arguments, **options)

    worker.execute_model = execute_model
    try:
        yield
    finally:
        del worker.execute_model


def cache_needs(worker: Any) -> int:
    """The bytes of cache with which the longest request can run."""
    if hasattr(worker, "get_kv_cache_layer_configs"):  # from 0.35
        layers = list(worker.get_kv_cache_layer_configs().values())
        specs = [each.spec for each in layers]
    else:
        layers = specs = list(worker.get_kv_cache_spec().values())
    longest = sum(each.max_memory_usage_bytes(worker.vllm_config) for each in layers)
    null_block = sum(each.page_size_bytes for each in specs)
    is_uniform = all(each == layers[0] for each in layers)
    return int((longest + null_block) * (1 if is_uniform else 1.5))  # unlike layers are padded


class Loader:
    """vLLM's own steps of loading, as _weights.Loader describes them."""

    def __init__(self, config: Any, shared: bool) -> None:
        import torch

        self._config, self._load_config = config, copy.copy(config.load_config)
        self._device = torch.device(config.device_config.device)
        self._unpacked = shared and is_cpu()
        self._linear = torch.nn.functional.linear

    def load(self, read: Callable[[Any, Callable[[], None]], None]) -> Any:
        stock = find("get_loader")(self._load_config)
        fill = stock.load_weights

        def load_weights(model: Any, model_config: Any) -> None:
            self._forbid_packing(model)
            read(model, lambda: fill(model, model_config))

        stock.load_weights = load_weights
        model = stock.load_model(vllm_config=self._config, model_config=self._config.model_config)
        self._drop_packed_copies(model)
        return model

    def construct(self) -> Any:
        stock, model_config = find("get_loader")(self._load_config), self._config.model_config
        with find("default_dtype")(model_config.dtype), self._device:
            model = stock.create_model(vllm_config=self._config, model_config=model_config)
        self._forbid_packing(model)
        return model

    def finish(self, model: Any) -> None:
        model_config = self._config.model_config
        with find("default_dtype")(model_config.dtype), find("already_processed")():
            find("process")(model, model_config, self._device)
        self._drop_packed_copies(model)
        model.eval()

    def why_not_shared(self, model: Any) -> str | None:
        quant_method = find("quant_method")
        for name, layer in model.named_modules():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, quant_method) and not method.supports_pre_processed_weights:
                return f"vLLM cannot give {type(method).__name__} weights that are processed"
            if is_cpu() and isinstance(method, find("plain_linear")) and layer.weight.ndim != 2:
                return f"the CPU's kernels would pack {name} a second time"
        return None

    def _forbid_packing(self, model: Any) -> None:
        """oneDNN would copy each matrix into memory of its own, and empty the parameter."""
        plain_linear = find("plain_linear")
        for layer in model.modules() if self._unpacked else ():
            method = getattr(layer, "quant_method", None)
            if isinstance(method, plain_linear) and layer.weight.ndim == 2:
                layer._cpu_skip_gemm_dispatch = True

    def _drop_packed_copies(self, model: Any) -> None:
        """Embeddings are packed regardless, but keep their parameter."""
        for name, layer in model.named_modules() if self._unpacked else ():
            if hasattr(layer, "cpu_linear"):
                if not layer.weight.numel():
                    raise _missing(f"_cpu_skip_gemm_dispatch in {name}")
                layer.cpu_linear = self._linear


@contextlib.contextmanager
def loading_with(config: Any, load_format: str, make_model: Callable[[], Any]) -> Iterator[None]:
    """Here, vLLM's model runner gets its model from `make_model`."""

    class CarpoolLoader(find("base_loader")):  # type: ignore[misc]
        def load_model(self, *arguments: Any, **options: Any) -> Any:
            config.load_config.load_format = stock_format
            return make_model()

        def download_model(self, model_config: Any) -> None:
            raise NotImplementedError

        def load_weights(self, model: Any, model_config: Any) -> None:
            raise NotImplementedError

    find("register_loader")(load_format)(CarpoolLoader)
    stock_format, config.load_config.load_format = config.load_config.load_format, load_format
    try:
        yield
    finally:
        config.load_config.load_format = stock_format


# The connector


def attention_block_size(kv_cache_config: Any) -> int:
    check_attributes(kv_cache_config, ("kv_cache_groups", "has_mamba_layers", "num_blocks"))
    if len(kv_cache_config.kv_cache_groups) != 1 or kv_cache_config.has_mamba_layers:
        raise ValueError("CarpoolConnector supports only models whose layers all use attention")
    (group,) = kv_cache_config.kv_cache_groups
    return int(getattr(group, "kv_cache_spec", group).block_size)  # the group's own, from 0.35


def computed_prompt(request: Any) -> list[int]:
    """Of a request that has ended. Empty if it was cut short, or its prompt is not all tokens."""
    ended_well = request.status.name in ("FINISHED_STOPPED", "FINISHED_LENGTH_CAPPED")
    if not ended_well or request.prompt_embeds is not None:
        return []
    return list(request.prompt_token_ids[: request.num_computed_tokens])


def besides_tokens(request: Any) -> list[object]:
    """What else of a request decides its cache, or who may use that."""
    adapter = request.lora_request and request.lora_request.lora_name
    media = [each.identifier for each in request.mm_features]
    return [request.cache_salt, adapter, media, request.prompt_embeds is None]


# The scheduler


@contextlib.contextmanager
def scheduling_nothing(scheduler: Any) -> Iterator[None]:
    """set_pause_state() would write to the log at each step."""
    state, scheduler._pause_state = scheduler._pause_state, find("paused")
    try:
        yield
    finally:
        scheduler._pause_state = state


def has_blocks_in_use(scheduler: Any) -> bool:
    pool = scheduler.kv_cache_manager.block_pool
    return bool(pool.get_num_free_blocks() < len(pool.blocks) - 1)


def blocks_in_use(scheduler: Any) -> list[int]:
    blocks = scheduler.kv_cache_manager.block_pool.blocks if has_blocks_in_use(scheduler) else ()
    return [each.block_id for each in blocks if each.ref_cnt and not each.is_null]


def is_running(request: Any) -> bool:
    return bool(request.status == find("running"))


def send_to_back(scheduler: Any, request: Any) -> None:
    """vLLM schedules nothing that waits behind a request that gets no blocks."""
    if request in scheduler.waiting:
        scheduler.waiting.remove_request(request)
        scheduler.waiting.add_request(request)


def forget_blocks(scheduler: Any, but: set[int]) -> None:
    """Takes blocks out of the prefix cache."""
    pool = scheduler.kv_cache_manager.block_pool
    pool.evict_blocks(set(range(len(pool.blocks))) - but)


def isolate_begun_requests(scheduler: Any) -> None:
    """Gives each request that has blocks a salt of its own, so that no other request finds the
    blocks that it fills from now on in the prefix cache."""
    for request in scheduler.requests.values():
        if request.num_computed_tokens or request.status == find("fetching"):
            request.cache_salt = secrets.token_hex(16)
            request.block_hashes.clear()
            request.update_block_hashes()


def fail_requests(scheduler: Any, outputs: dict[int, Any], message: str) -> None:
    """Ends every request with an error, which is added to a step's outputs."""
    error = find("request_error")(code="carpool_no_room", message=message, retryable=True)
    for request in scheduler.finish_requests(None, find("failed")):
        reason = request.get_finished_reason()
        output = find("output")(request.request_id, [], finish_reason=reason, error=error)
        outputs.setdefault(request.client_index, find("outputs")()).outputs.append(output)


class PartialPool:
    """vLLM's pool of blocks, with some kept out of its queue of free ones: at first, all from
    `count` on. vLLM makes the pool by name, so its methods are replaced in the one object.

    admit(request, n) says whether a request may take n blocks of the queue, and before_taking(n)
    runs just before n are taken. Both may offer blocks."""

    def __init__(
        self,
        scheduler: Any,
        count: int,
        admit: Callable[[Any, int], bool],
        before_taking: Callable[[int], None],
    ) -> None:
        check_attributes(scheduler, ELASTIC_ATTRIBUTES)
        manager = scheduler.kv_cache_manager
        self._scheduler, self._pool = scheduler, manager.block_pool
        self._queue = self._pool.free_block_queue
        self.size, self._withheld = len(self._pool.blocks), 0
        self.withhold(range(count, self.size))
        allocate, take = manager.allocate_slots, self._pool.get_new_blocks
        count_needed = manager.coordinator.get_num_blocks_to_allocate
        allocating: Any = None
        reserved = 0  # for fetches that are in flight

        def allocate_slots(request: Any, *arguments: Any, **options: Any) -> Any:
            nonlocal allocating, reserved
            allocating, reserved = request, options.get("reserved_blocks", 0)
            try:
                return allocate(request, *arguments, **options)
            finally:
                allocating = None

        def get_num_blocks_to_allocate(*arguments: Any, **options: Any) -> int:
            needed: int = count_needed(*arguments, **options)
            is_refused = (
                needed > 0 and allocating is not None and not admit(allocating, needed + reserved)
            )
            return self.size + needed if is_refused else needed

        def get_new_blocks(num_blocks: int) -> Any:
            before_taking(num_blocks)
            return take(num_blocks)

        manager.allocate_slots = allocate_slots
        manager.coordinator.get_num_blocks_to_allocate = get_num_blocks_to_allocate
        self._pool.get_new_blocks = get_new_blocks
        self._pool.get_num_free_blocks = lambda: self.free_count + self._withheld

    @property
    def free_count(self) -> int:
        return int(self._queue.num_free_blocks)

    @property
    def is_in_use(self) -> bool:
        return has_blocks_in_use(self._scheduler)

    def free_blocks(self) -> Iterator[tuple[int, bool]]:
        """In the order in which vLLM takes them, with whether each is in the prefix cache."""
        block = self._queue.fake_free_list_head
        for _ in range(self.free_count):
            block = block.next_free_block
            yield block.block_id, block.block_hash is not None

    def count_empty(self, most: int) -> int:
        """Of the next to be taken."""
        return sum(not is_cached for _, is_cached in itertools.islice(self.free_blocks(), most))

    def withhold(self, blocks: range) -> None:
        """They are free, and leave the prefix cache."""
        self._pool.evict_blocks(set(blocks))
        for block in blocks:
            self._queue.remove(self._pool.blocks[block])
        self._withheld += len(blocks)

    def offer(self, blocks: Iterable[int]) -> None:
        """They are the next to be taken."""
        offered = [self._pool.blocks[block] for block in blocks]
        self._queue.prepend_n(offered)
        self._withheld -= len(offered)


# The template that `carpool serve` forks its servers from

# What every server imports. One that is missing only makes a start slower.
_COMMON_MODULES = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.launchers.run_batch",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.generate.structured_decisions.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.scale_out.render.api_router",
    "vllm.entrypoints.serve.profile.api_router",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "fsspec",
)


def prepare_to_fork() -> None:
    check_version()
    settings = importlib.import_module("vllm.envs")
    if is_cpu() and settings.VLLM_WORKER_MULTIPROC_METHOD == "fork":
        # The platform overwrites the variable, for the sake of workers; see below.
        vars(settings)["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    find("cpu_worker" if is_cpu() else "cuda_worker")
    for module in _COMMON_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def prepare_to_start_workers() -> None:
    """OpenMP reads where to bind its threads as it loads, so a forked worker would not know."""
    settings = importlib.import_module("vllm.envs")
    if is_cpu() and settings.VLLM_CPU_OMP_THREADS_BIND != "nobind":
        vars(settings).pop("VLLM_WORKER_MULTIPROC_METHOD", None)
