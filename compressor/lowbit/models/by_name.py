"""Roles from tensor names and shapes alone, for architectures that transformers does not know."""

import re
from collections.abc import Mapping

from lowbit.models.roles import Module, Role, Survey, role_of_linear, role_of_other

_EMBEDDING = re.compile(r"embed|(^|[._])(emb|wte|wpe|shared|relative_attention_bias)(\.|$)")


def survey_by_name(shapes: Mapping[str, tuple[int, ...]], warning: str) -> Survey:
    modules = {}
    for tensor, shape in shapes.items():
        if len(shape) < 2:
            continue
        name = tensor.removesuffix(".weight")
        if len(shape) > 2 or name == tensor or "norm" in name:
            role = role_of_other(name, shape)
        elif _EMBEDDING.search(name):
            role = Role.EMBEDDING
        else:
            role = role_of_linear(name)
        modules[tensor] = Module(name, role, name)
    # GPT-2's descendants keep Conv1D, which shows in a fused q/k/v that is wider than it is tall.
    if any(name.endswith(".c_attn.weight") and shape[0] < shape[-1] for name, shape in shapes.items()):
        modules |= {t: Module(m.name, Role.TRANSPOSED, m.name) for t, m in modules.items() if m.role.compressible}
    return Survey(modules, unstored=[] if "lm_head.weight" in shapes else ["lm_head"], warnings=[warning], guessed=True)
