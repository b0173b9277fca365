"""transformers' own model for a checkpoint, with its weights loaded a part at a time."""

import contextlib
import copy
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lowbit.errors import InputError
from lowbit.methods.ternary import ternarize
from lowbit.models.by_class import survey_skeleton
from lowbit.models.matrix import EXPERT_NAME, spelling_of
from lowbit.models.skeleton import Conversion, Skeleton, UnknownModel
from lowbit.models.stored import StoredModel
from lowbit.quant.grid import TENSOR
from lowbit.quant.scheme import Layer, ternary_scheme
from lowbit.quant.weights import Weights
from lowbit.reporting.progress import Progress
from lowbit.runtime.experts import SeparateExperts, separate
from lowbit.runtime.layers import RoundingLinear, cache_argument
from lowbit.workers import free_memory, return_free_memory

HOST_RESIDENT_BYTES = 1 << 30  # of weights that `streamed` keeps loaded on a CPU


class LazyModel:
    """A model whose weights are loaded on demand. `contents[i]` names block i's tensors, and `outside` the rest."""

    rounds_activations = True  # where a layer's scheme does
    walks_towers = False  # whether a tower's layers are blocks too; it must be set before the blocks are first used

    def __init__(self, stored: StoredModel, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.stored, self.device, self.dtype = stored, device, dtype
        self.specs = stored.specs()
        try:
            skeleton = Skeleton(stored.config, runnable=dtype)
            self.survey = survey_skeleton(skeleton, stored.config, self.specs)
        except UnknownModel as reason:
            raise self._cannot_run(str(reason)) from None
        if self.survey.problems:
            raise InputError(*self.survey.problems)
        self.model: Any = skeleton.model.eval()
        self.parameter_of: dict[str, str] = {}  # stored tensor -> the model's parameter
        self._conversions: dict[str, Conversion] = {}  # of tensors that are merged, split or reordered on the way
        self._filled: dict[str, list[str]] = {}  # a conversion's first parameter -> all that it has filled
        self._map_parameters(skeleton)
        self.model.requires_grad_(False)
        masters = self.survey.compressible if stored.ternary.master_weights else []
        self._ternary = {f"{name}.weight" for name in masters if not stored.ternary.leaves_dense(name)}
        self._replaced: dict[str, nn.Module] = {}
        for module in self.model.modules():  # move the buffers that the model computes, such as rotary tables
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        self._compute_unstored(skeleton)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return [self.model.get_submodule(path) for path in self._block_paths]

    @cached_property
    def contents(self) -> list[list[str]]:
        """The names of each block's tensors. A tensor that several blocks share is listed in each."""
        contents: dict[str | None, list[str]] = {path: [] for path in (*self._block_paths, None)}
        stored = {parameter: name for name, parameter in self.parameter_of.items()}
        for name, parameter in self.parameter_of.items():
            contents[self._block_of(parameter)].append(name)
        for pair in self.model.all_tied_weights_keys.items():
            for user, original in (pair, pair[::-1]):
                if user not in stored and original in stored and self._block_of(original):
                    contents[self._block_of(user)].append(stored[original])
        return [contents[path] for path in self._block_paths]

    @property
    def outside(self) -> list[str]:
        return [name for name, parameter in self.parameter_of.items() if self._block_of(parameter) is None]

    def names_of(self, wanted: nn.Module | None) -> list[str]:
        """The checkpoint's names for a module's matrix: its own, or that of one that it is tied to."""
        weights = {f"{path}.weight" for path, module in self.model.named_modules() if module is wanted}
        weights |= {name for pair in self.model.all_tied_weights_keys.items() if weights & {*pair} for name in pair}
        return [name.removesuffix(".weight") for name, parameter in self.parameter_of.items() if parameter in weights]

    def check_blocks(self) -> None:
        """Raise now if the model cannot be run a block at a time."""
        _ = self._block_paths

    def linears(self, block: int, layers: Collection[str]) -> dict[str, Any]:
        """Those of `layers` that are in a block, as modules by name, except any whose weights transformers converts."""
        names = (name.removesuffix(".weight") for name in self.contents[block] if name not in self._conversions)
        return {name: self.module_of(f"{name}.weight") for name in names if name in layers}

    def attention(self, name: str) -> Any:
        """The attention module that a checkpoint calls `name`."""
        child = next((tensor for tensor in self.parameter_of if tensor.startswith(f"{name}.")), None)
        path = child and self.parameter_of[child].rsplit(".", child.removeprefix(name).count("."))[0]
        if not path or not cache_argument(module := self.model.get_submodule(path)):
            raise InputError(f"{name} keeps no cache of keys and values that lowbit can reach. Remove 'kv_cache'.")
        return module

    def module_of(self, tensor: str) -> nn.Module:
        module: nn.Module = self.model.get_submodule(self.parameter_of[tensor].rpartition(".")[0])
        return module

    def nbytes(self, names: Iterable[str]) -> int:
        return sum(self.specs[name].size for name in names) * self.dtype.itemsize

    def load(self, names: Iterable[str], progress: Progress | None = None) -> None:
        layers, progress = [], progress or Progress()
        converted: dict[str, list[str]] = {}
        for name in names:
            if name in self._conversions:
                converted.setdefault(self.parameter_of[name], []).append(name)
            elif (module := name.removesuffix(".weight")) in self.stored.layers or name in self._ternary:
                layers.append(module)
            else:
                self._set(self.parameter_of[name], self.stored.tensor(name, self.device))
                progress.advance(self.nbytes([name]))
        for parameter, parts in converted.items():
            self._convert(parameter, parts)
            progress.advance(self.nbytes(parts))
        self._load_layers(layers, progress)  # after their biases
        self._tie()

    def unload(self, names: Iterable[str]) -> None:
        names = list(names)
        for name in names:
            if name in self._replaced:
                self.model.set_submodule(self.parameter_of[name].rpartition(".")[0], self._replaced.pop(name))
        for parameter in (self.parameter_of[name] for name in names):
            for filled in self._filled.get(parameter, [parameter]):
                self._set(filled, torch.empty_like(self.model.get_parameter_or_buffer(filled), device="meta"))
        self._tie()
        return_free_memory()

    def _convert(self, parameter: str, parts: list[str]) -> None:
        """Load `parts` through transformers' own converter. Compressed parts are dequantized first."""
        converter = copy.deepcopy(self._conversions[parts[0]].converter)
        for name in parts:
            converter.add_tensor(
                parameter, name, self._conversions[name].pattern, self.stored.tensor(name, self.device)
            )
        results = converter.convert(parameter, model=self.model, config=self.model.config)
        self._filled[parameter] = list(results)
        for name, tensor in results.items():
            self._set(name, tensor[0] if isinstance(tensor, list) else tensor)

    def _load_layers(self, modules: list[str], progress: Progress) -> None:
        for module in modules:
            self._load_layer(f"{module}.weight", *self._layer(module))
            progress.advance(self.nbytes([f"{module}.weight"]))

    def _layer(self, module: str) -> tuple[Layer, Weights]:
        if module in self.stored.layers:
            return self.stored.layers[module], self.stored.weights(module, self.device)
        matrix = self.stored.matrix(module, self.device)
        layer = Layer(module, len(matrix), matrix.shape[1], matrix.dtype, ternary_scheme(TENSOR, torch.float32), "")
        return layer, ternarize(matrix, layer.grid)

    def _load_layer(self, name: str, layer: Layer, weights: Weights) -> None:
        if layer.scheme.activations is None or not self.rounds_activations:
            self._set(self.parameter_of[name], weights.dense(self.dtype))
        else:
            bias: Any = self.module_of(name).bias
            self.replace(name, RoundingLinear(weights.dense(self.dtype), bias, layer.scheme, weights.input_scale))

    def replace(self, name: str, module: nn.Module) -> None:
        if (eps := self.stored.ternary.input_norm_eps) is not None:
            gain = self.stored.tensor(f"{name.removesuffix('.weight')}.rms_norm.weight", self.device).to(self.dtype)
            norm = nn.RMSNorm(len(gain), eps, device="meta")
            norm.weight = nn.Parameter(gain, False)
            module = nn.Sequential(norm, module)
        self._replaced[name] = self.module_of(name)
        self.model.set_submodule(self.parameter_of[name].rpartition(".")[0], module)

    def _set(self, parameter: str, tensor: Tensor) -> None:
        path, _, attribute = parameter.rpartition(".")
        module = self.model.get_submodule(path)
        current = getattr(module, attribute)
        tensor = tensor.to(torch.float32 if self._keeps_float32(parameter, current) else current.dtype)
        setattr(module, attribute, nn.Parameter(tensor, False) if isinstance(current, nn.Parameter) else tensor)

    def _keeps_float32(self, parameter: str, current: Tensor) -> bool:
        patterns = self.model._keep_in_fp32_modules_strict or ()
        return current.is_floating_point() and any(re.search(pattern, parameter) for pattern in patterns)

    def _tie(self) -> None:
        """Tie shared weights again. A tied weight is stored once, under either of its names."""
        stored = set(self.parameter_of.values())
        for pair in self.model.all_tied_weights_keys.items():
            for target, source in (pair, pair[::-1]):
                if source in stored and target not in stored:
                    module, _, attribute = target.rpartition(".")
                    setattr(self.model.get_submodule(module), attribute, self.model.get_parameter(source))

    def _map_parameters(self, skeleton: Skeleton) -> None:
        for name in self.specs:
            if (path := skeleton.experts_of(name)) and (expert := EXPERT_NAME.match(name)):
                module, names = self.model.get_submodule(path), spelling_of(expert["leaf"], skeleton.family)
                if names and not isinstance(module, SeparateExperts):
                    self.model.set_submodule(path, separate(module, skeleton.experts[path], names))
                self.parameter_of[name] = f"{path}.{expert['index']}.{expert['leaf']}.weight"
            elif conversion := skeleton.conversion(name):
                self.parameter_of[name] = conversion.parameter
                if conversion.converter:
                    self._conversions[name] = conversion

    def _compute_unstored(self, skeleton: Skeleton) -> None:
        """Initialise the parameters that the model computes and no checkpoint holds, such as sinusoidal positions."""
        stored, ties = set(self.parameter_of.values()), self.model.all_tied_weights_keys
        accounted = stored | skeleton.split_off(stored) | {*ties, *ties.values()}
        for name, parameter in list(self.model.named_parameters()):
            if name not in accounted and any(re.search(p, name) for p in self.model._keys_to_ignore_on_load_missing):
                self._set(name, torch.zeros_like(parameter, device=self.device))
                self.model._init_weights(self.model.get_submodule(name.rpartition(".")[0]))

    @cached_property
    def _block_paths(self) -> dict[str, None]:
        """Every member of each outermost list that has linear layers, such as an encoder's and a decoder's."""
        modules = self.survey.modules.items()
        layers = [self.parameter_of[tensor] for tensor, m in modules if self.walks_towers and m.section == "towers"]
        layers += [self.parameter_of[tensor] for tensor, module in modules if module.role.compressible]
        lists = dict.fromkeys(
            re.split(r"\.\d+\.", parameter)[0] for parameter in layers if re.search(r"\.\d+\.", parameter)
        )
        if not lists:
            raise self._cannot_run("it has no list of blocks")
        return dict.fromkeys(block for path in lists for block in _listed_modules(self.model.get_submodule(path), path))

    def _block_of(self, parameter: str) -> str | None:
        prefixes = itertools.accumulate(parameter.split("."), "{}.{}".format)
        return next((prefix for prefix in prefixes if prefix in self._block_paths), None)

    def _cannot_run(self, reason: str) -> InputError:
        return InputError(
            f"lowbit cannot run the model in {self.stored.checkpoint.folder}: {reason}. Recipes that need no "
            "calibration, such as rtn4 and rtn8, do not run it."
        )


def in_fastest_dtype(stored: StoredModel, device: torch.device) -> LazyModel:
    """The model in the type that runs fastest on a device."""
    return LazyModel(stored, device, torch.bfloat16 if device.type == "cuda" else torch.float32)


def _listed_modules(module: nn.Module, path: str) -> Iterator[str]:
    """The modules in a list, and in the lists within it."""
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _listed_modules(child, f"{path}.{name}")
        else:
            yield f"{path}.{name}"


@contextlib.contextmanager
def wrapping(module: nn.Module, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the module's forward pass is `wrapper(forward, *args, **kwargs)`."""
    earlier = vars(module).get("forward")
    module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        del module.forward
        if earlier:
            module.forward = earlier


@contextlib.contextmanager
def streamed(lazy: LazyModel, gpu_share: float = 0.5, host_bytes: int | None = None) -> Iterator[Any]:
    """Yield the runnable model. Blocks that fit the budget stay loaded, and the others are read anew at each call."""

    def run_loaded(names: list[str], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        lazy.load(names)
        try:
            return forward(*args, **kwargs)
        finally:
            lazy.unload(names)

    budget, resident = resident_bytes(lazy.device, gpu_share, host_bytes), list(lazy.outside)
    with contextlib.ExitStack() as stack:
        for block, names in zip(lazy.blocks, lazy.contents, strict=True):
            if lazy.nbytes(resident + names) <= budget:
                resident += names
            else:
                stack.enter_context(wrapping(block, partial(run_loaded, names)))
        lazy.load(resident)
        stack.callback(lazy.unload, resident)
        yield lazy.model


def resident_bytes(device: torch.device, gpu_share: float = 0.5, host_bytes: int | None = None) -> int:
    """How many bytes of weights `streamed` keeps loaded."""
    if device.type == "cuda":
        return int(free_memory(device) * gpu_share)
    return HOST_RESIDENT_BYTES if host_bytes is None else host_bytes


@contextlib.contextmanager
def recomputed(lazy: LazyModel) -> Iterator[None]:
    """Gradient checkpointing: only each block's input is kept, and the backward pass computes the block again."""

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)

    with contextlib.ExitStack() as stack:
        for block in lazy.blocks:
            stack.enter_context(wrapping(block, run))
        yield
