"""gpt-oss's own container, `quant_method: mxfp4`: stacks of experts in MXFP4, and everything else dense."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowbit.checkpoint.folder import Checkpoint
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import CONFIG
from lowbit.errors import InputError
from lowbit.formats.microscaled import MXFP4Blocks
from lowbit.models.families import Family
from lowbit.models.matrix import EXPERT_NAME
from lowbit.models.roles import Role, Survey
from lowbit.models.stored import QUANTIZATION_CONFIG, Declared, dense_config, loaded_dtype
from lowbit.quant.grid import Block, MXFP4Grid
from lowbit.quant.scheme import Layer, Scheme
from lowbit.readers import Contents, vllm
from lowbit.readers.evidence import with_evidence
from lowbit.recipe.schema import Recipe
from lowbit.reporting.reports import Reader
from lowbit.targets.base import Target

_STACK = re.compile(r"(?P<prefix>.*\.experts)\.(?P<leaf>\w+)_(?P<suffix>blocks|scales)")
_DENSE_MODULES = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


class MXFP4(Target):
    name, formats = "mxfp4", (MXFP4Blocks(),)

    def is_asked(self, recipe: Recipe, family: Family) -> bool:
        fits = any((q.type, q.activations) == ("mxfp4", "none") for q in recipe.quantizers.values())
        return recipe.format == self.name or (recipe.format == "auto" and family.expert_format == self.name and fits)

    def obstacles(self, layers: Sequence[Layer], source: Declared, survey: Survey) -> dict[str, str]:
        others = (layer.name for layer in layers if survey.module(layer.name).role != Role.EXPERT)
        return dict.fromkeys(others if survey.family.expert_format else (), "the mxfp4 format holds only experts")

    def read(self, checkpoint: Checkpoint) -> Declared:
        dtype, tensors, layers = loaded_dtype(checkpoint.config, torch.bfloat16), {}, []
        for name, location in checkpoint.tensors.items():
            if not (stack := _STACK.fullmatch(name)):
                tensors[name] = location
                continue
            if len(location.spec.shape) < 3 or not location.spec.size:
                raise InputError(f"{name} is {location.spec}, and no stack of experts. Fetch or export it again.")
            count, rows, groups, *_ = location.spec.shape
            one = Spec(location.spec.dtype, (1, *location.spec.shape[1:]))
            for index in range(count):
                module = f"{stack['prefix']}.{index}.{stack['leaf']}"
                tensors[f"{module}.{stack['suffix']}"] = location.part(one, index * one.nbytes)
                if stack["suffix"] == "blocks":
                    layers.append(
                        Layer(module, rows, 32 * groups, dtype, Scheme(MXFP4Grid(4, Block(1, 32))), self.name)
                    )
        return Declared(dense_config(checkpoint.config), tensors, layers)

    def documents(self, source: Declared, layers: Sequence[Layer], survey: Survey) -> dict[str, Any]:
        block = {"quant_method": self.name, "modules_to_not_convert": _DENSE_MODULES}
        return {CONFIG: source.config | {QUANTIZATION_CONFIG: block}}

    def problems(self, layers: Sequence[Layer], survey: Survey) -> Iterator[str]:
        if survey.family.expert_format != self.name:
            yield "The format mxfp4 is gpt-oss's own. Use format: mxfp4-pack-quantized, or auto."

    def readers(self, contents: Contents) -> list[Reader]:
        stock = Reader(name="transformers", loads=True, note="it unpacks the experts without Triton")
        return with_evidence(contents, [stock, Reader(name="vLLM", loads=True, command=vllm.COMMAND)])

    def stored_as(self, name: str) -> tuple[str, int]:
        module, suffix = name.rsplit(".", 1) if name.endswith((".blocks", ".scales")) else (name, "")
        if name.endswith(".weight") or not (expert := EXPERT_NAME.match(module)):
            return name, 0
        return f"{expert['prefix']}.{expert['leaf']}{suffix and '_' + suffix}", int(expert["index"])
