"""Time one layer's experts beside Humming's: microseconds for the two products, with the routes made beforehand.

    python kernels/benchmarks/experts.py int4 humming-indexed humming-grouped --batch 1 16 256

Our second row is the whole layer: routing, both products, the gate and the weighted sum. The floor is the time that
the chosen experts' bytes take at the GPU's full read speed. Tokens choose their experts at random.
"""

import argparse
from functools import partial

import torch
from contenders import BF16, CONTENDERS, humming_layer, humming_tuning, random
from timing import bytes_per_microsecond, microseconds
from torch import Tensor

from lowbit_kernels import ExpertLinear, PackedExperts, dispatch

# Experts, choices of a token, hidden size and inner size.
MODELS = {"qwen3-30b": (128, 8, 2048, 768), "gpt-oss-20b": (32, 4, 2880, 2880), "mixtral": (8, 2, 4096, 14336)}
HUMMING = {"humming-indexed": "indexed", "humming-grouped": "grouped_contiguous"}
COPIES = 3


def draws(model: str, tokens: int) -> list[Tensor]:
    """Choices for a cycle of calls over the copies, in which the weights leave L2 before they are read again."""
    experts, top_k, _, _ = MODELS[model]
    generator = torch.Generator("cuda").manual_seed(tokens)
    if tokens > 1:
        return [*torch.rand(4 * COPIES, tokens, experts, generator=generator, device="cuda").topk(top_k).indices]
    in_turn = torch.randperm(experts, generator=generator, device="cuda").view(-1, 1, top_k)
    return [*in_turn.repeat_interleave(COPIES, 0)]


def our_layers(name: str, model: str) -> list[PackedExperts]:
    experts, _, hidden, inner = MODELS[model]

    def stack(n: int, k: int) -> ExpertLinear:
        return ExpertLinear([CONTENDERS[name].build(experts * n, k)], experts)

    return [PackedExperts(stack(2 * inner, hidden), stack(hidden, inner), "silu") for _ in range(COPIES)]


def time_our_products(layers: list[PackedExperts], model: str, tokens: int) -> float:
    experts, top_k, hidden, inner = MODELS[model]
    x, calls = random(BF16, tokens, hidden), []
    for i, choices in enumerate(draws(model, tokens)):
        layer, (rows, routes) = layers[i % COPIES], dispatch(x, choices, experts)
        calls.append(lambda _, layer=layer, rows=rows, routes=routes: layer.up(rows, routes))
        calls.append(partial(layer.down, routes=routes, settled=True))
    return 2 * microseconds(calls, random(BF16, tokens * top_k, inner), warm_up=2)


def time_our_layer(layers: list[PackedExperts], model: str, tokens: int) -> float:
    _, top_k, hidden, _ = MODELS[model]
    weights = random(BF16, tokens, top_k)
    calls = [
        partial(layers[i % COPIES], top_k_index=choices, top_k_weights=weights)
        for i, choices in enumerate(draws(model, tokens))
    ]
    return microseconds(calls, random(BF16, tokens, hidden))


def humming_times(kind: str, model: str, batches: list[int]) -> list[float]:
    """Its indexed product finds each row's token itself. Its grouped one takes sorted rows, as ours does."""
    from humming.testing.data import generate_moe_tensors

    experts, top_k, hidden, inner = MODELS[model]
    weights, shapes = {"dtype": "int4", "group_size": 128}, ((2 * inner, hidden), (hidden, inner))
    copies = [[humming_layer(weights, None, n, k, experts) for n, k in shapes] for _ in range(COPIES)]
    times = []
    for tokens in batches:
        sharing = (top_k if kind == "indexed" else 1, 1)
        inputs = [random(BF16, tokens * top_k // shared, k) for shared, (_, k) in zip(sharing, shapes, strict=True)]
        tunings, calls = [humming_tuning(layer, tokens * top_k, kind) for layer in copies[0]], []
        for i, choices in enumerate(draws(model, tokens)):
            for layer, x, shared, tuning in zip(copies[i % COPIES], inputs, sharing, tunings, strict=True):
                tables = generate_moe_tensors(choices.int(), experts, kind, tuning["block_shape"][0])[1:]
                routes = dict(
                    zip(("expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True)
                )
                call = partial(
                    layer, x, **routes, top_k=shared, compute_config={"gemm_type": kind}, tuning_config=tuning
                )
                calls.append(lambda _, call=call: call())
        times.append(2 * microseconds(calls, inputs[0], warm_up=2))
    return times


def floors(model: str, batches: list[int], bits: float) -> list[float]:
    _, _, hidden, inner = MODELS[model]
    each = 3 * hidden * inner * bits / 8 / bytes_per_microsecond()
    chosen = [[len(choices.unique()) for choices in draws(model, tokens)] for tokens in batches]
    return [each * sum(counts) / len(counts) for counts in chosen]


def show(name: str, times: list[float]) -> None:
    print(f"{name:24}", *(f"{time:8.1f}" for time in times), flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kernels", nargs="*", default=["int4", *HUMMING], help=f"ours from speed.py, or {[*HUMMING]}")
    parser.add_argument("--model", choices=MODELS, default="qwen3-30b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    options = parser.parse_args()
    model, batches = options.model, options.batch
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {model}, microseconds")
    print(f"{'batch':24}", *(f"{tokens:8}" for tokens in batches))
    show("floor of int4", floors(model, batches, CONTENDERS["int4"].bits))
    for name in options.kernels:
        if name in HUMMING:
            show(name, humming_times(HUMMING[name], model, batches))
        else:
            layers = our_layers(name, model)
            show(name, [time_our_products(layers, model, tokens) for tokens in batches])
            show(f"{name}, whole layer", [time_our_layer(layers, model, tokens) for tokens in batches])


if __name__ == "__main__":
    main()
