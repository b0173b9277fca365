"""Start vLLM's engine on a CPU, and judge what it computes."""

import json
import os
import select
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers

import lowbit
import tiny
from lowbit.checkpoint.data import CPU
from lowbit.checkpoint.folder import open_checkpoint
from lowbit.sources import open_model

HERE = Path(__file__).parent
PROMPTS = [tiny.random_ids(length, seed=length).tolist() for length in (5, 8, 12, 45)]
PATIENCE = 600  # seconds


def environment(work, plugins="cpu_shim,lowbit"):
    """For vLLM on the CPU, with the stand-ins, offline and on loopback."""
    # If the first is empty, vLLM believes that Triton works. Without bytecode, each start compiles vLLM anew.
    unwanted = ("CUDA_VISIBLE_DEVICES", "PYTHONDONTWRITEBYTECODE", "TORCHDYNAMO_DISABLE", "LOWBIT_KERNELS")
    return {name: value for name, value in os.environ.items() if name not in unwanted} | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
        "VLLM_PLUGINS": plugins,
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_CI_ENV": "1",  # torch.compile traces, and then skips Inductor
        "VLLM_CACHE_ROOT": str(work / "cache"),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }


class Refused(Exception):
    """vLLM raised."""


@dataclass
class Served:
    sequences: list
    logprobs: list
    layers: dict = field(default_factory=dict)
    quantization: str | None = None
    imported_at_start: list = field(default_factory=list)
    compiled: bool = False
    cuda_graphs: int = 0
    draft: dict = field(default_factory=dict)
    calls: int = 0
    log: str = ""

    @property
    def kernels(self):
        return {layer["runs_on"] for layer in self.layers.values()}

    @torch.no_grad()
    def replayed_in(self, model):
        """The same tokens, with the logprobs that a model of transformers gives them."""
        logprobs = []
        for ids in map(torch.tensor, self.sequences):
            rows = model(input_ids=ids[None, :-1]).logits[0].float().log_softmax(-1)
            logprobs += rows.gather(1, ids[1:, None])[:, 0].tolist()
        return Served(self.sequences, logprobs)


class Engine:
    """A process of `engine.py` for each rank."""

    def __init__(self, work, ranks=1, **options):
        self.work, self.ranks, self.jobs, self.processes = work, ranks, 0, []
        for rank in range(ranks):
            place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
            with (work / f"{rank}.log").open("w") as log:
                process = subprocess.Popen(
                    [sys.executable, HERE / "engine.py"],
                    env=environment(work, **options) | place | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
            self.processes.append(process)

    def serve(self, folder, kernels=False, patches=None, environment=None, then=None, prompts=PROMPTS, **settings):
        """`patches` has expressions that replace names in vLLM, and `settings` are arguments of `vllm.LLM`.

        `then` may have a folder to `reload`, an `adapter` for the requests, or `draft`, which loads the draft layer.
        `counted` names a function whose calls are counted, and `one_launch` decodes as the plugin's runner would.
        """
        self.jobs += 1
        job = {
            "folder": str(folder),
            "prompts": prompts,
            "settings": settings,
            "environment": {"LOWBIT_KERNELS": str(int(kernels))} | (environment or {}),
            **{key: str(value) for key, value in (then or {}).items()},
            "patches": patches or {},
            "meeting": (self.work / f"meeting-{self.jobs}").as_uri(),
        }
        start = (self.work / "0.log").stat().st_size
        for process in self.processes:
            print(json.dumps(job), file=process.stdin, flush=True)
        lines = [p.stdout.readline() if select.select([p.stdout], [], [], PATIENCE)[0] else "" for p in self.processes]
        log = (self.work / "0.log").read_bytes()[start:].decode(errors="replace")
        print(log)  # pytest shows it if the test fails
        if not all(lines):
            self.close()
            raise RuntimeError(f"The engine has ended, or hangs. Its logs are in {self.work}.")
        replies = [json.loads(line) for line in lines]
        if errors := [reply["error"] for reply in replies if "error" in reply]:
            raise Refused(errors[0])
        return Served(**replies[0], log=log)

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()


def in_transformers(folder, dtype=torch.float32):
    config = transformers.AutoConfig.from_pretrained(folder)
    is_multimodal = hasattr(config, "vision_config")
    auto = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, dtype=dtype).eval()
    for tensor in (*model.parameters(), *model.buffers()):  # a quantizer leaves some as they were stored
        if tensor.dtype == torch.bfloat16:
            tensor.data = tensor.data.to(dtype)
    return model


def with_decoded_weights(folder, ranks=1, dtype=torch.float32, rounds=True):
    """transformers' dense model with the folder's weights, decoded to float32. Its linear layers round their inputs.

    Where `ranks` share a layer's inputs, each rounds its own part.
    """
    stored, dense = open_model(open_checkpoint(folder)), folder.with_name(f"{folder.name}-decoded")
    if not dense.exists():
        lowbit.decompress(folder, dense, device="cpu")
        matrices = {f"{name}.weight": stored.matrix(name, CPU).float() for name in stored.layers}
        tiny.edit_tensors(dense, lambda tensors: tensors.update(matrices))
    model, tensors = in_transformers(dense, dtype), tiny.tensors(folder)
    for name, module in model.named_modules():
        if rounds and (layer := stored.layers.get(name)) and (inputs := layer.scheme.activations):
            parts = ranks if name.endswith(("o_proj", "down_proj")) else 1
            module.register_forward_pre_hook(_rounding(inputs.is_float, tensors.get(f"{name}.input_scale"), parts))
            model.rounds_inputs = True
    return model


def _rounding(to_fp8, fixed_scale, parts):
    top = 448 if to_fp8 else 127

    def hook(module, arguments):
        x = arguments[0].float().unflatten(-1, (parts, -1))
        largest = x.abs().amax(-1, keepdim=True).clamp(min=1e-30)  # the padding token's embedding is all zeros
        scale = largest / top if fixed_scale is None else fixed_scale.float()
        steps = (x / scale).clamp(-448 if to_fp8 else -128, top)
        rounded = steps.to(torch.float8_e4m3fn).float() if to_fp8 else steps.round()
        return (rounded * scale).flatten(-2).to(arguments[0].dtype)

    return hook


def gaps(served, model):
    """For each token that vLLM read or wrote, how far its logprob is from the model's."""
    return (torch.tensor(served.replayed_in(model).logprobs) - torch.tensor(served.logprobs)).abs()


def assert_agrees(served, model):
    """An input that lies at a tie may round either way, which moves the logprobs of that token and of later ones.

    The tokens before the first tie agree exactly. Those after it are off by 0.02 on average in FP8, and less in int8.
    """
    found = gaps(served, model)
    if getattr(model, "rounds_inputs", False) or hasattr(model.config, "quantization_config"):
        assert found.quantile(0.1) < 1e-4 and found.mean() < 0.03 and found.max() < 0.2
    else:
        assert found.max() < 1e-4
