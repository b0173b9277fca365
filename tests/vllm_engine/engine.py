"""vLLM's engine as a child process: a JSON job on each line of stdin, and a JSON reply on stdout.

Importing vLLM takes much longer than serving a tiny model does, so one process serves many in turn.
"""

import contextlib
import copy
import gc
import json
import os
import pkgutil
import sys
import traceback
from unittest import mock

import torch
from vllm import LLM, SamplingParams, logger
from vllm.compilation.counter import compilation_counter
from vllm.config import CUDAGraphMode, SpeculativeConfig, set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.plugins import load_general_plugins
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model

SETTINGS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "enforce_eager": True,
    "max_model_len": 64,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # the longest prompt is prefilled in chunks,
    "block_size": 32,  # and crosses a block of the cache
    "kv_cache_memory_bytes": 2**24,
    "kernel_config": {"enable_jit_warmup": False},
    "generation_config": "vllm",
}
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "detokenize": False}
GREEDY |= {"prompt_logprobs": 0, "logprobs": 0}
RANKS = int(os.environ.get("WORLD_SIZE", 1))


def describe(model):
    """What runs each compressed layer, and the bytes that it holds."""
    layers = {}
    for name, module in model.named_modules():
        method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
        if method and not any(word in type(method).__name__ for word in ("Unquantized", "KVCache")):
            held = sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
            layers[name] = {"runs_on": type(getattr(module, "packed", method)).__name__, "bytes": held}
    return layers


def is_compiled(model):
    return any(vars(module).get("compiled") for module in model.modules())


def addresses(model):
    return {name: tensor.data_ptr() for name, tensor in model.named_buffers() if ".packed." in name}


def discard(model):
    """What the deepest sleep does to the weights."""
    for name, tensor in model.named_buffers():
        if ".packed." in name:
            tensor.zero_()


def reload(llm, folder):
    before = llm.apply_model(addresses)
    sleeps = llm.model_config.enable_sleep_mode
    if sleeps:
        llm.sleep(level=2)
        llm.wake_up(tags=["weights"])
    llm.apply_model(discard)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    if sleeps:
        llm.wake_up(tags=["kv_cache"])
    assert before[0] and llm.apply_model(addresses) == before, "CUDA graphs would go on with the old weights"


def draft_of(model, config):
    """A digest of each of the draft's tensors, as the GPU runner loads them. The CPU's runs no draft."""
    targets = {"target_model_config": config.model_config, "target_parallel_config": config.parallel_config}
    config = copy.copy(config)
    config.speculative_config = SpeculativeConfig(method="mtp", num_speculative_tokens=1, **targets)
    with set_current_vllm_config(config):
        draft = load_eagle_model(model, config)
    shared = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    own = ((name, tensor) for name, tensor in draft.state_dict(keep_vars=True).items() if id(tensor) not in shared)
    return {name: float(tensor.double().square().sum()) for name, tensor in own}


def decode_in_one_launch(model, config):
    """As the plugin's runner would, if it takes the model. cpu_shim lays its cache out as FlashAttention does."""
    from lowbit_vllm import one_launch, runner

    on_a_gpu, forward = object.__new__(runner.GPUModelRunner), model.forward
    on_a_gpu.model, on_a_gpu.vllm_config, on_a_gpu.model_config = model, config, config.model_config
    with (
        mock.patch.object(one_launch, "BACKEND", "CPU_ATTN"),
        mock.patch.object(config.compilation_config, "cudagraph_mode", CUDAGraphMode.FULL),
    ):
        if not runner.adopt(on_a_gpu):
            return

    def either(input_ids, positions, **more):
        if len(positions) > 1:
            return forward(input_ids, positions, **more)
        metadata, _, _, place = get_attention_context(model.model.layers[0].self_attn.attn.layer_name)
        return on_a_gpu.decoder(input_ids, positions, metadata.block_table[0], place)

    model.forward = either


def generate_as_they_arrive(engine, prompts, arrivals):
    """Each arrival has the step before which a prompt comes, and its changes to the sampling."""
    waiting, replies, step = dict(enumerate(arrivals)), {}, 0
    while waiting or engine.has_unfinished_requests():
        for i in [i for i, (due, _) in waiting.items() if due == step]:
            engine.add_request(str(i), {"prompt_token_ids": prompts[i]}, SamplingParams(**GREEDY | waiting.pop(i)[1]))
        replies |= {int(reply.request_id): reply for reply in engine.step()}
        step += 1
    return [replies[i] for i in range(len(prompts))]


def serve(job):
    name = job.get("counted")
    try:
        with (
            mock.patch(name, autospec=True, side_effect=pkgutil.resolve_name(name))
            if name
            else contextlib.nullcontext()
        ):
            return _serve(job)
    finally:
        gc.collect()
        cleanup_dist_env_and_memory()
        torch.compiler.reset()
        logger._print_info_once.cache_clear()


def _serve(job):
    settings = SETTINGS | job["settings"]
    if RANKS > 1:  # they meet in a file, where vLLM would open a port to all hosts
        torch.distributed.init_process_group("gloo", job["meeting"], rank=int(os.environ["RANK"]), world_size=RANKS)
        settings |= {"tensor_parallel_size": RANKS, "distributed_executor_backend": "external_launcher"}
    before = compilation_counter.clone()
    llm = LLM(job["folder"], **settings)
    if job.get("one_launch"):
        llm.apply_model(lambda model: decode_in_one_launch(model, llm.llm_engine.vllm_config))
    if job.get("reload"):
        reload(llm, job["reload"])
    adapter = LoRARequest("adapter", 1, job["adapter"]) if job.get("adapter") else None
    if job.get("arrivals"):
        replies = generate_as_they_arrive(llm.llm_engine, job["prompts"], job["arrivals"])
    else:
        replies = llm.generate(job["prompts"], SamplingParams(**GREEDY), use_tqdm=False, lora_request=adapter)
    sequences, logprobs = [], []
    for prompt, reply in zip(job["prompts"], replies, strict=True):
        ids, new = [*prompt, *reply.outputs[0].token_ids], reply.outputs[0].logprobs
        sequences.append(ids)
        logprobs += [at[i].logprob for i, at in zip(ids[1:], [*reply.prompt_logprobs[1:], *new], strict=True)]
    reply = {
        "sequences": sequences,
        "logprobs": logprobs,
        "layers": llm.apply_model(describe)[0],
        "quantization": llm.model_config.quantization,
        "compiled": llm.apply_model(is_compiled)[0],
        "cuda_graphs": compilation_counter.num_cudagraph_captured - before.num_cudagraph_captured,
    }
    if job.get("counted"):
        reply["calls"] = pkgutil.resolve_name(job["counted"]).call_count
    if job.get("draft"):
        reply["draft"] = llm.apply_model(lambda model: draft_of(model, llm.llm_engine.vllm_config))[0]
    llm.llm_engine.engine_core.shutdown()
    return reply


def main():
    gc.disable()
    gc.collect = lambda *_: 0  # vLLM collects at every stage, which takes longer than serving a tiny model
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    load_general_plugins()
    imported = sorted(name for name in sys.modules if name.startswith("lowbit"))
    for job in map(json.loads, sys.stdin):
        try:
            with mock.patch.dict(os.environ, job["environment"]), contextlib.ExitStack() as patches:
                for name, code in job["patches"].items():
                    patches.enter_context(mock.patch(name, eval(code)))
                reply = serve(job) | {"imported_at_start": imported}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()
