"""CarpoolConnector, with which one vLLM server reads a prompt and another continues it."""

import logging
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import carpool
from carpool.vllm import _internals, _names, _options
from carpool.vllm._handover.cache import Cache
from carpool.vllm._handover.fetching import Fetches
from carpool.vllm._handover.offer import Offer, ticket_for
from carpool.vllm._handover.offering import Offers
from carpool.vllm._handover.settings import Settings
from carpool.vllm._settings import is_switched_on
from carpool.vllm._weights import UPDATE

if TYPE_CHECKING:
    from carpool.vllm._worker import Worker

log = logging.getLogger("vllm.carpool")

_OFFER = "carpool"  # its name in a request's kv_transfer_params
# An idle server that takes turns keeps its turn this long for an offer, and then parks it.
_PARK_SECONDS = 0.5
# A step with no tokens waits this long for a fetch, which further such steps would only slow down.
_IDLE_WAIT_SECONDS = 0.01
_NULL_BLOCK = 0


class _Server:
    """What the scheduler's connector and the worker's share. One thread runs both."""

    def __init__(self, config: Any, settings: Settings, tensors: Any, blocks: int) -> None:
        role = config.kv_transfer_config
        self.engine = carpool.TransferEngine(
            settings.listen, settings.advertise, encrypt=settings.encrypt
        )
        cache = Cache(self.engine, tensors, blocks, shown=role.is_kv_producer)
        self.offers: Offers | None = None
        if role.is_kv_producer:
            self.offers = Offers(self.engine, cache, settings.expiry, in_pool=is_switched_on())
        self.fetches = Fetches(self.engine, cache, settings.transport, settings.timeout)
        self.is_idle = True
        self._worker: Worker | None = None
        if is_switched_on():
            from carpool.vllm._ranks import ranks_for

            self._worker = ranks_for(config).worker
        if self._worker and self._worker.cache:  # it limits the offers that are parked
            cache.size = min(cache.size, self._worker.cache.usual_size)
        name, options = config.model_config.served_model_name, _options.deciding_the_weights(config)
        self._model = _names.digest([name, options, cache.format])

    @property
    def is_wanted(self) -> bool:
        return self._worker is not None and self._worker.turns.wanted

    @property
    def is_resident(self) -> bool:
        return self._worker is None or self._worker.turns.is_open

    @property
    def park_after(self) -> float:
        if self.is_wanted:
            return 0
        return _PARK_SECONDS if self._worker and self.is_idle else math.inf

    def context(self, request: Any) -> list[object]:
        """All that decides a cache's contents, besides the tokens."""
        segment = self._worker.weights.segment if self._worker else None
        update = segment.metadata[UPDATE] if segment else ""
        return [self._model, update, _internals.besides_tokens(request)]


_servers: dict[str, _Server] = {}


class _NoMetadata(_internals.find("connector_metadata")):  # type: ignore[misc]
    pass


class CarpoolConnector(_internals.find("connector")):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        _internals.check_version()
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        transfer.kv_load_failure_policy = "recompute"  # before the scheduler reads it
        self._config, self._key = vllm_config, transfer.engine_id
        self._settings = Settings.read(transfer.kv_connector_extra_config)
        self._blocks = kv_cache_config.num_blocks
        self._block_size = _internals.attention_block_size(kv_cache_config)
        self._matches: dict[str, tuple[Offer, int]] = {}  # with the tokens that are cached here
        is_alone = vllm_config.parallel_config.world_size == 1
        if not is_alone or (role.name == "SCHEDULER" and self._key not in _servers):
            raise ValueError(
                "CarpoolConnector needs one worker, in the engine's process: set CARPOOL_VLLM=1, "
                "or use --distributed-executor-backend uni with no tensor or pipeline parallelism"
            )

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return is_switched_on()

    @property
    def _server(self) -> _Server:
        return _servers[self._key]

    # In the scheduler. A server that takes turns keeps its turn while either of these two holds.

    def is_fetching(self) -> bool:
        return bool(self._server.fetches.pending)

    def has_offers_in_cache(self) -> bool:
        return bool(self._server.offers and self._server.offers.in_cache)

    def on_new_request(self, request: Any) -> None:
        given = (request.kv_transfer_params or {}).get(_OFFER)
        try:
            if given is not None:
                self._matches[request.request_id] = Offer.from_json(given), 0
        except ValueError as error:
            log.warning("Computing a prompt again, for its offer is bad: %s", error)

    def _decline(self, request: Any) -> None:
        if match := self._matches.pop(request.request_id, None):
            self._server.fetches.decline(match[0])

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if request.request_id not in self._matches:
            return 0, False
        if self._server.is_wanted:  # or fetches that overlap would keep the turn for ever
            return None, False
        offer, _ = self._matches[request.request_id]
        tokens, context = (request.prompt_token_ids or [])[: offer.tokens], self._server.context
        ticket = ticket_for(offer.salt, offer.blocks, tokens, context(request))
        if ticket != offer.ticket or len(tokens) != offer.tokens:
            log.warning(
                "Computing a prompt again, for its offer is of another prompt, or from a server "
                "with another model name, options or weights"
            )
            self._decline(request)
            return 0, False
        self._matches[request.request_id] = offer, num_computed_tokens
        more = max(offer.tokens - num_computed_tokens, 0)
        return more, more > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if not num_external_tokens:
            self._decline(request)
            return
        offer, cached = self._matches.pop(request.request_id)
        first = cached // self._block_size
        end = math.ceil((cached + num_external_tokens) / self._block_size)
        ours = blocks.get_block_ids()[0][first:end]
        self._server.fetches.add(request.request_id, offer, first, ours)

    def build_connector_meta(self, scheduler_output: Any) -> _NoMetadata:
        self._server.is_idle = not scheduler_output.total_num_scheduled_tokens
        if self._server.is_resident:  # vLLM can also announce blocks between turns
            self._server.fetches.begin()
        return _NoMetadata()

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        self._decline(request)
        offers, tokens = self._server.offers, _internals.computed_prompt(request)
        blocks = block_ids[: math.ceil(len(tokens) / self._block_size)]
        is_asked = (request.kv_transfer_params or {}).get("do_remote_decode")
        if not (offers and is_asked and tokens) or _NULL_BLOCK in blocks:
            return False, None
        offer = offers.make(request.request_id, blocks, tokens, self._server.context(request))
        if offer is None:
            return False, None
        return True, {"do_remote_prefill": True, "do_remote_decode": False, _OFFER: offer.to_json()}

    # In the worker

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        _servers[self._key] = _Server(self._config, self._settings, kv_caches, self._blocks)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        server = self._server
        fetched = server.fetches.take_ended(_IDLE_WAIT_SECONDS if server.is_idle else 0)
        return _internals.find("transfer_results")(
            finished_sending=server.offers.release(server.park_after) if server.offers else set(),
            finished_recving=set(fetched),
            failed_recving={request for request, succeeded in fetched.items() if not succeeded},
        )

    def shutdown(self) -> None:
        if server := _servers.get(self._key):
            if server.offers:
                server.offers.close()
            server.engine.close()

    # A fetch begins as soon as its step is scheduled, and no layer waits for one.

    def start_load_kv(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, *arguments: Any, **options: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
