"""transformers' own model for a checkpoint, with its weights loaded a part at a time."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from lowbit.errors import InputError
from lowbit.methods.ternary import ternarize
from lowbit.models.roles import Role
from lowbit.models.skeleton import Skeleton, UnknownModel, survey_skeleton
from lowbit.quant.grid import TENSOR
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.progress import Progress
from lowbit.reporting.wording import some
from lowbit.runtime.layers import RoundingLinear, SeparateExperts
from lowbit.sources.model import StoredModel


class LazyModel:
    """`blocks` are the transformer blocks. `contents[i]` names block i's tensors, and `outside` the rest."""

    def __init__(self, stored: StoredModel, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.stored, self.device, self.dtype = stored, device, dtype
        self.specs = stored.specs()
        shapes = {name: spec.shape for name, spec in self.specs.items()}
        try:
            skeleton = Skeleton(stored.config, runnable=dtype)
            self.survey = survey_skeleton(skeleton, stored.config, shapes)
        except UnknownModel as reason:
            raise self._cannot_run(str(reason)) from None
        if self.survey.problems:
            raise InputError(*self.survey.problems)
        self.model: Any = skeleton.model.eval().requires_grad_(False)
        self.homes = self._find_homes(skeleton)  # stored tensor -> the model's parameter
        masters = self.survey.compressible if stored.bitnet.master_weights else []
        self._ternary = {f"{name}.weight" for name in masters if not stored.bitnet.leaves_dense(name)}
        self._replaced: dict[str, nn.Module] = {}
        for module in self.model.modules():  # those that the model computes itself, such as rotary tables
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))

    @property
    def blocks(self) -> nn.ModuleList:
        blocks: nn.ModuleList = self.model.get_submodule(self._blocks_path)
        return blocks

    @cached_property
    def contents(self) -> list[list[str]]:
        contents: list[list[str]] = [[] for _ in self.blocks]
        for name, home in self.homes.items():
            if home.startswith(prefix := f"{self._blocks_path}."):
                contents[int(home.removeprefix(prefix).partition(".")[0])].append(name)
        return contents

    @property
    def outside(self) -> list[str]:
        return [name for name, home in self.homes.items() if not home.startswith(f"{self._blocks_path}.")]

    def check_blocks(self) -> None:
        """Raise now if the model cannot be run a block at a time."""
        _ = self._blocks_path

    def module_of(self, tensor: str) -> nn.Module:
        module: nn.Module = self.model.get_submodule(self.homes[tensor].rpartition(".")[0])
        return module

    def nbytes(self, names: Iterable[str]) -> int:
        return sum(self.specs[name].size for name in names) * self.dtype.itemsize

    def load(self, names: Iterable[str], progress: Progress | None = None) -> None:
        layers, progress = {}, progress or Progress()
        for name in names:
            if (module := name.removesuffix(".weight")) in self.stored.layers or name in self._ternary:
                layers[name] = module
            else:
                self._set(name, self.stored.tensor(name, self.device))
                progress.advance(self.nbytes([name]))
        for name, module in layers.items():  # after their biases
            self._load_layer(name, *self._layer(module))
            progress.advance(self.nbytes([name]))
        self._tie()

    def unload(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            if name in self._replaced:
                self.model.set_submodule(self.homes[name].rpartition(".")[0], self._replaced.pop(name))
        for name in names:
            self._set(name, torch.empty(self.specs[name].shape, dtype=self.specs[name].dtype, device="meta"))
        self._tie()

    def _layer(self, module: str) -> tuple[Layer, Weights]:
        if module in self.stored.layers:
            return self.stored.layers[module], self.stored.weights(module, self.device)
        matrix = self.stored.matrix(module, self.device)
        layer = Layer(module, len(matrix), matrix.shape[1], matrix.dtype, ternary_scheme(TENSOR, torch.float32), "")
        return layer, ternarize(matrix, layer.grid)

    def _load_layer(self, name: str, layer: Layer, weights: Weights) -> None:
        if layer.scheme.activations is None:
            self._set(name, weights.dense(self.dtype))
        else:
            bias: Any = self.module_of(name).bias
            code_dtype = layer.scheme.activations.code_dtype
            self._replace(name, RoundingLinear(weights.dense(self.dtype), bias, code_dtype, weights.input_scale))

    def _replace(self, name: str, module: nn.Module) -> None:
        if (eps := self.stored.bitnet.input_norm_eps) is not None:
            gain = self.stored.tensor(f"{name.removesuffix('.weight')}.rms_norm.weight", self.device).to(self.dtype)
            norm = nn.RMSNorm(len(gain), eps, device="meta")
            norm.weight = nn.Parameter(gain, False)
            module = nn.Sequential(norm, module)
        self._replaced[name] = self.module_of(name)
        self.model.set_submodule(self.homes[name].rpartition(".")[0], module)

    def _set(self, name: str, tensor: Tensor) -> None:
        module, attribute = self.module_of(name), self.homes[name].rpartition(".")[2]
        current = getattr(module, attribute)
        tensor = tensor.to(current.dtype)
        setattr(module, attribute, nn.Parameter(tensor, False) if isinstance(current, nn.Parameter) else tensor)

    def _tie(self) -> None:
        """A tied weight is stored once, under either of its names."""
        stored = set(self.homes.values())
        for pair in self.model.all_tied_weights_keys.items():
            for target, source in (pair, pair[::-1]):
                if source in stored and target not in stored:
                    module, _, attribute = target.rpartition(".")
                    setattr(self.model.get_submodule(module), attribute, self.model.get_parameter(source))

    def _find_homes(self, skeleton: Skeleton) -> dict[str, str]:
        homes = {}
        for name in self.specs:
            home, converted = skeleton.destination(name)
            if home is not None:
                homes[name] = self._expert_home(name, home) if converted else home
        return homes

    def _expert_home(self, name: str, stacked_parameter: str) -> str:
        path = stacked_parameter.rpartition(".")[0]
        experts = self.model.get_submodule(path)
        found = re.search(r"\.experts\.(\d+\.(\w+)\.weight)$", name)
        spellings = ((names.gate, names.up, names.down) for names in self.survey.family.experts)
        names = next((names for names in spellings if found and found[2] in names), None)
        if not found or not names or not (isinstance(experts, SeparateExperts) or hasattr(experts, "_apply_gate")):
            raise self._cannot_run(f"transformers rearranges {name} as it loads")
        if not isinstance(experts, SeparateExperts):
            self.model.set_submodule(path, SeparateExperts(experts, names).to(self.dtype))
        return f"{path}.{found[1]}"

    @cached_property
    def _blocks_path(self) -> str:
        layers = [self.homes[tensor] for tensor, module in self.survey.modules.items() if module.role == Role.LINEAR]
        lists = sorted({re.split(r"\.\d+\.", home)[0] for home in layers})
        if len(lists) != 1:
            raise self._cannot_run(f"it has no single list of blocks ({some(lists)})")
        return lists[0]

    def _cannot_run(self, reason: str) -> InputError:
        return InputError(
            f"lowbit cannot run the model in {self.stored.checkpoint.folder}: {reason}. Recipes that need no "
            "calibration, such as rtn4 and sparse24-magnitude, do not run it."
        )


HOST_RESIDENT_BYTES = 1 << 30


def writes_text(lazy: LazyModel) -> bool:
    return bool(lazy.model.can_generate()) and type(lazy.model).__name__.endswith(
        ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
    )


def require_language_model(lazy: LazyModel) -> None:
    if not writes_text(lazy):
        name = type(lazy.model).__name__
        raise InputError(f"{name} is no causal language model, so it predicts no text. Give one that is.")


@contextlib.contextmanager
def streamed(lazy: LazyModel, gpu_share: float = 0.5) -> Iterator[Any]:
    """The model. Blocks that fit the budget stay loaded, and the others are read anew at each call."""
    budget = HOST_RESIDENT_BYTES
    if lazy.device.type == "cuda":
        budget = int(torch.cuda.mem_get_info(lazy.device)[0] * gpu_share)
    resident, hooks = list(lazy.outside), []
    for block, names in zip(lazy.blocks, lazy.contents, strict=True):
        if lazy.nbytes(resident + names) <= budget:
            resident += names
        else:
            hooks.append(block.register_forward_pre_hook(partial(lambda names, *_: lazy.load(names), names)))
            hooks.append(block.register_forward_hook(partial(lambda names, *_: lazy.unload(names), names)))
    lazy.load(resident)
    try:
        with torch.no_grad():
            yield lazy.model
    finally:
        lazy.unload(resident)
        for hook in hooks:
            hook.remove()
