"""Stand-ins for attention, experts and the integer products. They compute in float32."""

import torch
from torch.nn import functional
from vllm.model_executor.kernels.linear import MPLinearKernel, register_linear_kernel
from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_embedding
from vllm.platforms import PlatformEnum

from cpu_shim import stand_in


@stand_in
def get_scheduler_metadata(*settings):
    """The real one shares attention out among threads."""


def side_by_side(keys):
    """The cache's keys and values as a GPU's backends lay them out, so that lowbit's persistent twin can share it."""
    *outer, size = keys.shape
    return keys.as_strided((*outer, 2 * size), (*keys.stride()[:2], 2 * size, 1)).chunk(2, -1)


@stand_in
def cpu_attn_reshape_and_cache(key, value, keys, values, places, isa, k_scale, v_scale, cache_type):
    """`keys` and `values` are [blocks, heads, block size, head size]."""
    if keys.dtype != key.dtype:
        raise NotImplementedError("cpu_shim has no quantized KV cache")
    tokens, (keys, values) = (places >= 0).nonzero()[:, 0], side_by_side(keys)
    block, offset = places[tokens] // keys.shape[2], places[tokens] % keys.shape[2]
    keys[block, :, offset], values[block, :, offset] = key[tokens], value[tokens]


@stand_in
def cpu_attention_with_kv_cache(
    query, keys, values, out, starts, lengths, scale, causal, alibi, window, table, cap, _, sinks, *rest
):
    if not causal or alibi is not None or sinks is not None:
        raise NotImplementedError("cpu_shim has only causal attention, without ALiBi or sinks")
    block, sharing = keys.shape[2], query.shape[1] // keys.shape[1]
    for row, length in enumerate(lengths.tolist()):
        q = query[starts[row] : starts[row + 1]].float()
        past = torch.arange(length)
        k, v = (
            cache[table[row, past // block], :, past % block].float().repeat_interleave(sharing, 1)
            for cache in side_by_side(keys)
        )
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        if cap:
            scores = (scores / cap).tanh() * cap
        age = past[length - len(q) :, None] - past
        scores.masked_fill_((age < 0) | (age >= (window if window > 0 else length)), -torch.inf)
        out[starts[row] : starts[row + 1]] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@stand_in
def prepack_moe_weight(weight, out, isa):
    out.copy_(weight)


@stand_in
def cpu_fused_moe(out, x, w13, w2, bias13, bias2, shares, chosen, already_shared, activation, isa):
    if activation != "silu" or bias13 is not None or bias2 is not None:
        raise NotImplementedError("cpu_shim has only SiLU experts without biases")
    total = torch.zeros(x.shape)
    for expert in chosen.unique().tolist():
        tokens, rank = (chosen == expert).nonzero(as_tuple=True)
        gate, up = (x[tokens].float() @ w13[expert].float().t()).chunk(2, -1)
        y = (functional.silu(gate) * up) @ w2[expert].float().t()
        total.index_add_(0, tokens, y if already_shared else y * shares[tokens, rank, None])
    out.copy_(total)


_INT8_MATRICES = []


def _int8_steps(x):
    return x.float().abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127


@stand_in
def create_onednn_scaled_mm_handler(weight, scales, dtype, dynamic, zero_points, cache_size):
    if zero_points or not dynamic:
        raise NotImplementedError("cpu_shim has only symmetric, dynamic int8 activations")
    _INT8_MATRICES.append(weight.float() * scales.float().reshape(1, -1))
    return len(_INT8_MATRICES) - 1


@stand_in
def release_dnnl_matmul_handler(handle):
    """The matrices live as long as the process."""


@stand_in
def dynamic_scaled_int8_quant(out, x, scales, zero_points):
    scales.copy_(_int8_steps(x))
    out.copy_((x.float() / scales).round().clamp(-128, 127))


@stand_in
def onednn_scaled_mm(out, x, scales, zero_points, correction, bias, handle):
    out.copy_(x.float() @ _INT8_MATRICES[int(handle)] * scales + (0 if bias is None else bias))


def unpack(words, bits, count):
    """The first `count` fields of each row's little-endian bit stream."""
    stream = (words.contiguous().view(torch.uint8)[..., None] >> torch.arange(8, dtype=torch.uint8)) & 1
    fields = stream.flatten(-2)[..., : count * bits].unflatten(-1, (count, bits))
    return (fields << torch.arange(bits, dtype=torch.uint8)).sum(-1, dtype=torch.int16)


@stand_in
def cpu_gemm_wna16(x, words, out, scales, zero_points, bias, per_word, isa):
    """vLLM has repacked 4-bit codes as [N / 16, K, 16]; scales and zero points are [groups, N]."""
    k, n = x.shape[1], out.shape[1]
    codes = unpack(words, 4, k * 16).view(-1, k, 16).transpose(0, 1).reshape(len(scales), -1, n)
    codes -= 8 if zero_points is None else unpack(zero_points, 4, n)[:, None]
    out.copy_(x.float() @ (codes * scales.float()[:, None]).view(k, n) + (0 if bias is None else bias))


class PlainDecodeKernel(MPLinearKernel):
    """The last choice for `pack-quantized`, since vLLM's CPU backend has a kernel for 4 bits only."""

    @classmethod
    def get_min_capability(cls):
        return -1

    @classmethod
    def can_implement(cls, config):
        return config.act_type.itemsize > 1, "PlainDecodeKernel takes 16-bit and 32-bit inputs"

    def process_weights_after_loading(self, layer):
        words, scales, zero_points = self._get_weight_params(layer)
        (k, n), bits = self.config.partition_weight_shape, self.config.weight_type.size_bits
        codes = unpack(words.data, bits, k).view(n, scales.shape[1], -1)
        codes -= unpack(zero_points.data.t(), bits, n).t()[..., None] if self.config.zero_points else 2 ** (bits - 1)
        layer.decoded = (codes * scales.data.float()[..., None]).view(n, k)

    def apply_weights(self, layer, x, bias=None):
        inputs = x.float()
        if rounding := getattr(layer, "_humming_input_quant_config", None):  # how vLLM asks for int activations
            if (rounding["num_bits"], rounding["strategy"]) != (8, "token"):
                raise NotImplementedError("cpu_shim rounds activations only to int8, token by token")
            steps = _int8_steps(inputs)
            inputs = (inputs / steps).round().clamp(-128, 127) * steps
        return functional.linear(inputs, layer.decoded, None if bias is None else bias.float()).to(x.dtype)


register_linear_kernel(PlainDecodeKernel, PlatformEnum.CPU, "mp")


def gather_rows(ids, words, scales, hidden, bits):
    """A packed embedding's lookup, which is a Triton kernel."""
    codes = unpack(words[ids], bits, hidden).view(len(ids), scales.shape[1], -1) - 2 ** (bits - 1)
    return (codes * scales[ids].float()[..., None]).flatten(1).to(scales.dtype)


compressed_tensors_embedding._dequant_gather_triton = gather_rows
