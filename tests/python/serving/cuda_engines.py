"""Runs vLLM's engine and its CUDA worker on the doubles, in vLLM's own Python. Give it a folder.

Kernels are only recorded there, so no token is ever sampled and no cache is ever written. This
supplies both, and checks the bytes that Carpool must keep or move."""

import multiprocessing
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from vllm import LLM, SamplingParams

import carpool
import host_kernels
from carpool.vllm import _internals
from carpool.vllm._cache import FixedCache
from carpool.vllm._ranks import ranks_for

FOLDER, PROMPT = Path(sys.argv[1]), [1 + i % 200 for i in range(70)]
OPTIONS = {
    "skip_tokenizer_init": True,
    "max_model_len": 256,
    "max_num_batched_tokens": 256,
    "max_num_seqs": 2,
    "block_size": 16,
    "kv_cache_memory_bytes": 4 << 20,
    "async_scheduling": False,
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1],
    },
}
# A page of a layer has two of these blocks. So the second request needs a second page in each.
ELASTIC = {"block_size": 2048, "kv_cache_memory_bytes": 32 << 20}


def write_checkpoint():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(FOLDER)


def with_results(method):
    def compute(*arguments):
        with host_kernels.Computing():
            return method(*arguments)

    return compute


class Engine:
    def __init__(self, role):
        FixedCache.save = with_results(FixedCache.save)
        FixedCache.restore = with_results(FixedCache.restore)
        transfer = {"kv_transfer_config": {"kv_connector": "CarpoolConnector", "kv_role": role}}
        self.engine = LLM(str(FOLDER), **OPTIONS | (transfer if role else ELASTIC)).llm_engine
        self.scheduler = self.engine.engine_core.engine_core.scheduler
        self.worker = ranks_for(self.scheduler.vllm_config).worker
        self._update, self.scheduler.update_from_output = (
            self.scheduler.update_from_output,
            self._supply_tokens,
        )

    def _supply_tokens(self, step, output):
        if step.total_num_scheduled_tokens:
            output.sampled_token_ids = [[7] for _ in output.req_ids]
        return self._update(step, output)

    def was_attached(self):
        return self.worker.weights.was_attached

    def check_weights(self):
        stored = load_file(FOLDER / "model.safetensors")
        parts = {
            "qkv_proj": ["q_proj", "k_proj", "v_proj"],
            "gate_up_proj": ["gate_proj", "up_proj"],
        }
        with self.worker.turns.resident():
            for name, parameter in self.worker.weights.model.named_parameters():
                fused = name.split(".")[-2]
                names = [name.replace(fused, each) for each in parts.get(fused, [fused])]
                expected = torch.cat([stored.pop(each) for each in names])
                assert parameter.is_cuda and torch.equal(parameter.cpu(), expected), name
        assert not stored

    def begin(self, name, count, transfer=None):
        more = {"kv_transfer_params": transfer} if transfer else None
        settings = SamplingParams(max_tokens=count, ignore_eos=True, temperature=0, extra_args=more)
        self.engine.add_request(name, {"prompt_token_ids": PROMPT}, settings)

    def step(self):
        """Until there is a token. Gives the request's output."""
        while not (outputs := self.engine.step()):
            pass
        return outputs[0]

    def _memory(self):
        return self.worker.cache._buffer

    def fill_cache(self, seed):
        size = self.worker.cache.size
        noise = torch.randint(256, (size,), generator=torch.manual_seed(seed), dtype=torch.uint8)
        self._memory().write(noise.numpy())

    def blocks(self, ids=None):
        """The bytes of the running request's whole blocks, in each layer."""
        if ids is None:
            (request,) = self.scheduler.requests
            ids = self.scheduler.kv_cache_manager.get_block_ids(request)[0]
        whole, start = torch.frombuffer(self._memory().read(), dtype=torch.uint8), self._memory()
        return [
            bytes(
                whole.as_strided(layer.shape, layer.stride(), layer.data_ptr() - start.address)[
                    list(ids[: len(PROMPT) // 16])
                ].numpy()
            )
            for layer in self.worker.cache._layers
        ]

    def _give_way(self):
        rival, seen = carpool.Group("rival", priority=1), []

        def take_the_pool():
            pool = next(each for each in carpool.devices() if each.name == "cuda:0")
            with rival.turn(60), rival.alloc(pool.capacity, "cuda:0") as everything:
                seen.append(self._memory().asleep)
                everything.write(b"\xff" * everything.size)

        (thread := threading.Thread(target=take_the_pool)).start()
        while not self.worker.turns.wanted:
            time.sleep(0.01)
        output = self.step()
        thread.join()
        assert seen == [True] and not output.finished

    def grow_and_shrink(self):
        kv = self._memory()
        assert kv.committed == kv.minimum == 2 * kv.page_size
        for name, pages in ("first", 2), ("second", 4):
            self.begin(name, 180)
            self.step(), self.step()
            assert kv.committed == pages * kv.page_size
        for request in self.scheduler.requests:
            (block,) = self.scheduler.kv_cache_manager.get_block_ids(request)[0]
            for layer in self.worker.cache._layers:
                kv.write(os.urandom(layer.stride(0)), layer[block].data_ptr() - kv.address)
        before = kv.read()
        self._give_way()
        assert kv.read() == before and kv.committed == 4 * kv.page_size
        self.engine.abort_request(["first", "second"])
        self.engine.step()
        while kv.committed > kv.minimum:
            time.sleep(0.01)

    def give_way_in_mid_stream(self):
        self.begin("long", 180)
        self.step()
        self.fill_cache(1)
        before = self.blocks()
        self._give_way()
        assert self.blocks() == before and any(before[0])
        assert not any(self.blocks([100] * 4)[0])  # the rest was discarded
        self.engine.abort_request(["long"])
        self.engine.step()

    def sleep_and_wake(self):
        self.engine.sleep(1)
        assert self._memory().asleep
        self.engine.wake_up()
        assert not self._memory().asleep

    def offer(self):
        self.begin("prefill", 1, {"do_remote_decode": True})
        transfer = self.step().kv_transfer_params
        transfer.pop("remote_prefill_cached_tokens", None)  # or that would be the count below
        self.fill_cache(2)
        return transfer, self.blocks(transfer["carpool"]["blocks"])

    def continue_from(self, transfer):
        self.begin("decode", 9, transfer)
        cached = self.step().num_cached_tokens
        (link,) = self.scheduler.connector._server.fetches._links.values()
        return cached, link.cache()[0].region.transport, self.blocks()


def start(role):
    """An Engine in a process of its own, as a function that calls its methods."""
    ours, theirs = multiprocessing.Pipe()
    if not os.fork():
        try:
            ours.close()
            engine = Engine(role)
            while True:
                name, arguments = theirs.recv()
                theirs.send(getattr(engine, name)(*arguments))
        except EOFError:
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    theirs.close()
    return lambda name, *arguments: ours.send((name, arguments)) or ours.recv()


def main():
    write_checkpoint()
    _internals.prepare_to_fork()
    first = start("kv_producer")
    assert not first("was_attached")
    second = start("kv_consumer")
    first("check_weights")
    assert second("was_attached")
    second("check_weights")

    first("give_way_in_mid_stream")
    second("sleep_and_wake")
    start(None)("grow_and_shrink")
    first("check_weights")
    second("check_weights")

    transfer, offered = first("offer")
    cached, transport, fetched = second("continue_from", transfer)
    assert cached >= len(PROMPT) - 1 and transport == "mapped", (cached, transport)
    assert fetched == offered and any(offered[0])
    print(f"vLLM {_internals.version()}: loaded, attached, slept, woke, handed over and grew")


main()
