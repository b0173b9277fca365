"""How much an error in each weight changes the model's predictions: the diagonal of the Fisher information."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lowbit.calibration.gradients import NoGradients, backpropagate, differentiable
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.runtime.samples import Sample

_GROUP_SIZE = 32  # adjacent weights share one mean, which is enough since their rounding errors are alike
_TOKENS = 64  # whose gradients at the logits are squared at once


def in_groups(matrix: Tensor) -> Tensor:
    return matrix.view(len(matrix), -1, math.gcd(matrix.shape[1], _GROUP_SIZE))


def fisher_information(
    source: StoredModel,
    layers: Collection[str],
    samples: Sequence[Sample],
    seed: int,
    device: torch.device,
    progress: Progress,
) -> dict[str, Tensor]:
    """[rows, groups] for each layer that a token reaches. A tied table has the sum of its two uses."""
    lazy, found = differentiable(source, device), dict[str, Tensor]()
    head, table = lazy.model.get_output_embeddings(), lazy.model.get_input_embeddings()
    names = {module: name for module in (head, table) for name in lazy.names_of(module) if name in layers}

    def squares_of(name: str) -> Tensor:
        if name not in found:
            shape = in_groups(torch.empty(lazy.specs[f"{name}.weight"].shape, device="meta")).shape[:2]
            found[name] = torch.zeros(shape, device=device)
        return found[name]

    def observe(rows: slice, name: str, x: Tensor, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2)
        if name == "table":
            scaled = gradient.float() * getattr(table, "embed_scale", 1)
            squares_of(names[table]).index_put_((x.flatten(),), in_groups(scaled.square_()).mean(2), accumulate=True)
        elif name == "head":  # token by token, since a whole gradient would be as large as the head
            for outputs, inputs in zip(gradient.split(_TOKENS), x.flatten(0, -2).split(_TOKENS), strict=True):
                squares_of(names[head]).addmm_(outputs.float().square().t(), in_groups(inputs.float().square()).mean(2))
        else:
            length = samples[rows.start].length if rows.stop - rows.start > 1 else max(len(gradient), 1)
            windows = (tensor.split(length) for tensor in (gradient, x.flatten(0, -2).to(gradient.dtype)))
            for outputs, inputs in zip(*windows, strict=True):
                squares_of(name).add_(in_groups((outputs.t() @ inputs).float().square_()).mean(2))

    outer = {role: module for role, module in (("head", head), ("table", table)) if module in names}
    progress.start("Measuring sensitivity", len(samples), "samples")
    try:
        backpropagate(lazy, samples, seed, lambda index: lazy.linears(index, layers), outer, observe, progress)
    except NoGradients as reason:
        raise InputError(f"{reason} A budget needs them to choose widths. Leave it out, and set 'bits'.") from reason
    return found
