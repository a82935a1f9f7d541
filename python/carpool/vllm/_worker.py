"""vLLM's worker for the CPU or for CUDA, with its weights and its KV cache in a group."""

import contextlib
import functools
import logging
import math
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.metadata import distributions
from typing import Any

import torch

import carpool
from carpool._arguments import device_name
from carpool.torch._tensors import return_freed_memory
from carpool.vllm import _cache, _internals, _names, _options
from carpool.vllm._cache import Cache, FixedCache
from carpool.vllm._elastic import ElasticCache, Need, Refusal, Usage
from carpool.vllm._ranks import Ranks
from carpool.vllm._settings import Settings
from carpool.vllm._turns import Turns
from carpool.vllm._updater import Updater
from carpool.vllm._weights import UPDATE, Weights

log = logging.getLogger("vllm.carpool")

MIB = 2**20
_PAGE = 2 * MIB  # the most that a size is rounded up to
_LONGEST_GROUP_NAME = 63
# Requests fail once every entry has been refused for this long.
_REFUSAL_SECONDS = 10.0


def _checkpoint_folder(model_config: Any) -> str:
    if os.path.isdir(model_config.model):
        return str(model_config.model)
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "params.json"):  # vLLM has just fetched one of them
        path = try_to_load_from_cache(model_config.model, name, revision=model_config.revision)
        if isinstance(path, str):
            return os.path.dirname(path)
    raise ValueError(
        f"Carpool cannot tell which checkpoint {model_config.model!r} is; "
        "give its folder, or set CARPOOL_VLLM_WEIGHTS=private"
    )


def _in_a_turn(name: str) -> Any:
    """The stock worker's method, with the model resident."""

    def method(self: "Worker", *arguments: Any, **options: Any) -> Any:
        with self.turns.resident():
            return getattr(super(Worker, self), name)(*arguments, **options)

    return method


class Worker(_internals.worker_base()):  # type: ignore[misc]
    """Each step of the start takes a turn of its own, so that other servers answer meanwhile.
    From then on the scheduler takes the turns."""

    def __init__(self, vllm_config: Any, *arguments: Any, **options: Any) -> None:
        _internals.check_names()
        super().__init__(vllm_config, *arguments, **options)
        self.settings = Settings.from_environment()
        served = vllm_config.model_config.served_model_name.encode()
        name = served[-_LONGEST_GROUP_NAME:].decode(errors="ignore")
        self.turns = Turns(carpool.Group(name, self.settings.priority), self.settings.time_slice)
        self.cache: Cache | None = None  # a model that only encodes has none
        self._usual_cache_size = 0
        self.updater: Updater | None = None
        self._rank_count = vllm_config.parallel_config.world_size
        if self._rank_count == 1:
            self._ranks = Ranks(vllm_config, self)

    def init_device(self) -> None:
        # vLLM would refuse to start unless this share of the GPU is free. The pool decides that.
        self.cache_config.gpu_memory_utilization = 1e-6
        super().init_device()

    def allocation_context(self, tag: str) -> AbstractContextManager[Any]:
        return (
            self.cache.allocation()
            if self.cache and tag == _cache.TAG
            else contextlib.nullcontext()
        )

    # Weights

    def _checkpoint(self) -> str:
        folder = _checkpoint_folder(self.model_config)
        prefix = _names.model_prefix(self.settings.name or self.model_config.model)
        return _names.checkpoint_prefix(prefix, folder)

    def _weights_name(self) -> str:
        """Each GPU has a segment of its own to update, so each has another name."""
        is_cuda = self.device.type == "cuda"
        key = _options.deciding_the_weights(self.vllm_config) | {
            "versions": [carpool.__version__, _internals.version(), torch.__version__],
            "gpu": torch.cuda.get_device_properties(self.device).uuid if is_cuda else None,
            "environment": _internals.find("environment")(),
        }
        if self._rank_count > 1:
            key["part"] = [self.rank, self._rank_count, self.parallel_config.tensor_parallel_size]
        if self.model_config.is_moe or self.model_config.quantization:
            # Their layout is that of a kernel, which vLLM picks from what is installed.
            key["packages"] = sorted({f"{each.name} {each.version}" for each in distributions()})
        return f"{self._checkpoint()}/{_names.digest(key)}"

    def load_model(self, **options: Any) -> None:
        name = None if self.settings.private_weights else self._weights_name()
        loader = _internals.Loader(self.vllm_config, shared=name is not None)

        def make_model() -> torch.nn.Module:
            self.weights = Weights(name, loader, self.turns.group, self.device)
            return self.weights.model

        loading = _internals.loading_with(self.vllm_config, _options.LOAD_FORMAT, make_model)
        with self.turns.resident(), loading:
            super().load_model(**options)
        self._report_weights()
        try:
            # Weights can leave the pool only after a holder has slept, and this one may be killed.
            self.turns.group.sleep()
        except (MemoryError, OSError) as error:
            log.warning("This server cannot sleep, so it will keep its room: %s", error)
        if self.weights.segment:
            context = functools.partial(_internals.current_config, self.vllm_config)
            self.updater = Updater(self.weights, self.turns, context, self._rank_count == 1)
            self.updater.catch_up()

    def _report_weights(self) -> None:
        segment, size = self.weights.segment, self.weights.size / MIB
        if segment is None:
            log.info("Carpool holds %.0f MiB of private weights", size)
            return
        verb = "attached to" if self.weights.was_attached else "published"
        log.info("Carpool %s %.0f MiB of weights: %s", verb, size, segment.name)
        if _internals.is_cpu():
            log.info(
                "Shared weights are not packed for oneDNN. Where vLLM has oneDNN, "
                "CARPOOL_VLLM_WEIGHTS=private is faster, but its packed weights cannot sleep."
            )

    def reload_weights(self, *arguments: Any, **options: Any) -> None:
        """Callers reload after a sleep of level 2, which here has kept the weights."""
        segment = self.weights.segment
        is_current = segment and _names.parent(segment.name) == self._checkpoint()
        if arguments or options or not segment or not is_current or segment.metadata[UPDATE]:
            self.reset_weights()

    def reset_weights(self) -> None:
        raise RuntimeError("with CARPOOL_VLLM=1, change the weights with carpool.vllm.publish")

    # The KV cache

    def _pool(self) -> tuple[str, int]:
        name = "host" if self.device.type == "cpu" else str(device_name(self.device))
        return name, next(each.capacity for each in carpool.devices() if each.name == name)

    def room_needed(self) -> tuple[str, int, int]:
        """The device, its pool's capacity, and the bytes of that which a turn takes."""
        sizes = self.weights.size, self.cache.size if self.cache else 0
        return *self._pool(), sum(math.ceil(size / _PAGE) * _PAGE for size in sizes)

    def _has_elastic_cache(self) -> bool:
        """On a GPU, peers can neither map an elastic cache nor reach it by RDMA."""
        hands_over = self.device.type != "cpu" and self.vllm_config.kv_transfer_config is not None
        chosen, obstacle = self.settings.elastic_cache, _internals.why_not_elastic(self.vllm_config)
        if chosen and obstacle:
            raise ValueError(f"CARPOOL_VLLM_CACHE cannot be elastic: {obstacle}")
        return not (obstacle or hands_over) if chosen is None else chosen

    def _default_cache_sizes(self) -> tuple[int, int]:
        """The usual size, and the most. A fixed cache that filled the pool would keep every other
        model out, and be slow to wake."""
        name, pool = self._pool()
        pool //= self._rank_count if name == "host" else 1
        room = pool - pool // 100 - self.weights.size - 4 * MIB
        needed = _internals.cache_needs(self)
        if needed > room and self.model_config.original_max_model_len != -1:
            each = " for each worker" if self._rank_count > 1 else ""
            raise MemoryError(
                f"the pool on {name} has {pool // MIB} MiB{each}: too little for "
                f"{self.weights.size // MIB} MiB of weights and {needed // MIB} MiB of KV cache "
                f"for one request of {self.model_config.max_model_len} tokens; "
                "lower --max-model-len, or enlarge the pool"
            )
        usual = min(room, max(needed, self.weights.size // 2, self.settings.cache_minimum))
        return usual, room if self._has_elastic_cache() else usual

    def determine_available_memory(self) -> int:
        """vLLM is told the usual size, since on the CPU it requires that much to be free now."""
        given = self.cache_config.kv_cache_memory_bytes
        usual, most = (given, given) if given else self._default_cache_sizes()
        self._usual_cache_size = self.cache_config.kv_cache_memory_bytes = usual
        with self.turns.resident():
            return int(super().determine_available_memory()) + int(most - usual)

    def _check_cache_fits(self, size: int) -> None:
        """An elastic cache would find out only when a long request waited for ever."""
        name, pool = self._pool()
        if self.weights.size + size > pool:
            raise MemoryError(
                f"the pool on {name} has {pool // MIB} MiB: too little for "
                f"{self.weights.size // MIB} MiB of weights and {size // MIB} MiB of KV cache; "
                "lower --kv-cache-memory-bytes, or enlarge the pool"
            )

    def _allocate(self, allocate: Callable[[], None], attempts: int = 3) -> None:
        try:
            with self.turns.resident():
                return allocate()
        except MemoryError:
            if attempts == 1:
                raise
        time.sleep(0.2)  # of two starting servers that wait for each other's room, one is refused
        return self._allocate(allocate, attempts - 1)

    def _make_cache(self, size: int) -> None:
        if self._has_elastic_cache():
            self.cache = ElasticCache(self.turns, self.device, size, self._usual_cache_size)
        else:
            self.cache = FixedCache(self.turns.group, self.device, size)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if size := _internals.cache_size(kv_cache_config):
            self._check_cache_fits(size)
            self._allocate(lambda: self._make_cache(size))
        with self.turns.resident():
            super().initialize_from_config(kv_cache_config)
            if self.cache:
                self.cache.bind(_internals.cache_layers(self), kv_cache_config.num_blocks)
        if isinstance(self.cache, ElasticCache):
            self._allocate(self.cache.commit_for_warm_up)

    def compile_or_warm_up_model(self) -> Any:
        is_elastic = isinstance(self.cache, ElasticCache)
        blocks = _internals.using_one_block(self) if is_elastic else contextlib.nullcontext()
        with self.turns.resident(), blocks:
            times = super().compile_or_warm_up_model()
        _internals.finish_pipeline_stage(self)
        return_freed_memory()
        if self.updater:
            self.updater.start()  # no sooner, for its use of a GPU would spoil a graph's capture
        return times

    # The scheduler's turns; see Ranks.

    def enter_turn(self, timeout: float) -> tuple[bool, str | None]:
        return self.turns.enter(timeout), self.turns.refusal(_REFUSAL_SECONDS)

    def restore_cache(self) -> set[int] | None:
        """Gives the units that an elastic cache has dropped, or else see FixedCache.restore()."""
        if isinstance(self.cache, FixedCache):
            return self.cache.restore()
        return self.cache.begin_turn() if isinstance(self.cache, ElasticCache) else None

    def what_is_wanted(self) -> tuple[bool, bool]:
        """The turn, and some of the cache."""
        return self.turns.wanted, isinstance(self.cache, ElasticCache) and self.cache.is_wanted

    def leave_turn(self, contents: Any, gives_way: bool) -> None:
        with self.turns.lock:
            if isinstance(self.cache, FixedCache) and contents is not None:
                self.cache.save(contents)
            elif isinstance(self.cache, ElasticCache) and contents is not None:
                self.cache.end_turn(contents, gives_way)
            self.turns.leave()
        if gives_way:
            torch.cuda.empty_cache()  # the rival's activations need room outside the pool

    # The scheduler's elastic cache; see ElasticBlocks.

    def describe_elastic_cache(self) -> tuple[int, float] | None:
        """Its least unit, and the part of it that is its usual size."""
        if not isinstance(cache := self.cache, ElasticCache):
            return None
        return cache.least_unit(), cache.usual_size / cache.size

    def begin_elastic_cache(self, unit: int) -> None:
        if isinstance(self.cache, ElasticCache):
            self._allocate(functools.partial(self.cache.begin, unit, self.settings.cache_minimum))

    def grow_cache(self, units: list[int], need: Need) -> Refusal | None:
        return self.cache.grow(units, need) if isinstance(self.cache, ElasticCache) else None

    def shrink_cache(self, usage: Usage) -> set[int]:
        if not isinstance(self.cache, ElasticCache):
            return set()
        self.cache.shrink(usage, "wanted")
        return self.cache.take_dropped()

    def relax_cache(self) -> None:
        if isinstance(self.cache, ElasticCache):
            self.cache.relax()

    # vLLM's own sleep. The engine has paused the scheduler, and emptied the prefix cache.

    def sleep(self, level: int = 1) -> None:
        self.turns.lighten()
        self.turns.group.sleep()
        return_freed_memory()

    def discard(self, tags: tuple[str, ...]) -> None:
        if self.cache and _cache.TAG in tags:
            self.turns.lighten()
            self.turns.group.sleep(_cache.TAG)

    def wake_up(self, tags: list[str] | None = None) -> None:
        with self.turns.resident():
            pass

    def probe_forward(self) -> Any:
        """A health check, from 0.36. It is not worth putting another model to sleep for."""
        if self._rank_count > 1:
            return None  # another rank may not get its turn, and this one would wait for it
        turn = self.turns.group.turn(timeout=0)
        with contextlib.suppress(MemoryError, TimeoutError), turn, self.turns.lock:
            return super().probe_forward()
        return None

    apply_model = _in_a_turn("apply_model")
    compute_weight_checksums = _in_a_turn("compute_weight_checksums")
    execute_dummy_batch = _in_a_turn("execute_dummy_batch")
    save_sharded_state = _in_a_turn("save_sharded_state")
    save_tensorized_model = _in_a_turn("save_tensorized_model")
