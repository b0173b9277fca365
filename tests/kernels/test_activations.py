"""Rounded activations: the twin against compressed-tensors, and the kernel against the twin, bit for bit."""

import pytest
import torch

from lowbit_kernels import ActivationFormat, PackedLinear, UnsupportedError, fake_quantize
from random_layers import BF16, FP16, FP32, assert_matches, fp4, weight_only

# By the name of compressed-tensors' scheme: the format, and the scale that it is given.
FORMATS = {
    "NVFP4": (ActivationFormat("fp4", 16, "e4m3"), torch.tensor([431.7])),
    "MXFP4": (ActivationFormat("fp4", 32, "e8m0"), None),
    "MXFP8": (ActivationFormat("fp8", 32, "e8m0"), None),
    "FP8_BLOCK": (ActivationFormat("fp8", 128), None),
    "W4A8": (ActivationFormat("int8"), None),
    "W4AFP8": (ActivationFormat("fp8"), None),
    "FP8": (ActivationFormat("fp8", scale="fixed"), torch.tensor([0.0173])),
}


def inputs(k, dtype):
    """Rows from too small for any scale to too large for the given one, with zeros and ties."""
    x = torch.randn(90, k) * 2.0 ** torch.linspace(-30, 10, 90)[:, None]
    x[0], x[1, : k // 2] = 0, 0
    x[2] = torch.arange(k) % 49 / 4 - 6
    x[3] *= 2.0**-100
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("name", FORMATS)
def test_the_twin_is_compressed_tensors(name, dtype):
    from compressed_tensors.quantization import QuantizationStatus, preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    (activations, given), module = FORMATS[name], torch.nn.Module()
    module.quantization_status = QuantizationStatus.COMPRESSED
    if activations.scale == "fixed":
        module.input_scale = given.to(dtype)
    else:
        module.input_global_scale = given
    x = inputs(1024, dtype).view(2, 45, 1024)
    expected = forward_quantize(module, x, "input", preset_name_to_scheme(name, ["Linear"]).input_activations)
    torch.testing.assert_close(fake_quantize(x, activations, given), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("name", FORMATS)
def test_the_kernel_is_the_twin(name, dtype):
    activations, given = FORMATS[name]
    for k in (4, 100, 576, 14336):
        x = inputs(k, dtype)
        for scale in (None,) if given is None else (given, given * (1 + torch.rand(len(x)))):
            found = fake_quantize(x.cuda(), activations, scale)
            torch.testing.assert_close(found.cpu(), fake_quantize(x, activations, scale), rtol=0, atol=0)


def test_a_ragged_group_and_a_scale_for_each_token(device):
    activations, x = FORMATS["NVFP4"][0], torch.randn(3, 40, device=device).to(BF16)
    scales = torch.tensor([3.0, 100, 4000])
    expected = [fake_quantize(torch.nn.functional.pad(x[i], (0, 8)), activations, scales[i])[:40] for i in range(3)]
    assert torch.equal(fake_quantize(x, activations, scales), torch.stack(expected))
    assert fake_quantize(x[:0], activations, scales[0]).shape == (0, 40)


@pytest.mark.parametrize("name", FORMATS)
def test_layers_round_their_inputs(device, name):
    activations, given = FORMATS[name]
    if activations.element == "fp4":
        layer, weights = fp4(activations.group, 75, 1152, device, activations=activations, input_scale=given)
    else:
        layer, weights = weight_only(4, 75, 1152, 128, False, BF16, device, activations=activations, input_scale=given)
    assert_matches(layer, weights, BF16, input_scale=given, batches=[1, 50])


def test_only_layers_that_round_alike_are_joined():
    activations, given = FORMATS["NVFP4"]
    same, other = ([fp4(16, 32, 64, "cpu", activations=activations, input_scale=s)[0]] for s in (given, 2 * given))
    x = torch.randn(2, 64)
    torch.testing.assert_close(PackedLinear.joined(same * 2)(x), same[0](x).repeat(1, 2))
    assert PackedLinear.joined(same + other) is None
    assert PackedLinear.joined([*same, fp4(16, 32, 64, "cpu")[0]]) is None


def test_a_format_and_its_scale_must_agree():
    with pytest.raises(ValueError, match="needs one input scale"):
        fp4(16, 32, 64, "cpu", activations=FORMATS["NVFP4"][0])
    with pytest.raises(ValueError, match="needs a format"):
        fp4(16, 32, 64, "cpu", input_scale=torch.ones(1))
    with pytest.raises(ValueError, match="takes no input scale"):
        fake_quantize(torch.ones(2, 32), FORMATS["MXFP4"][0], torch.ones(1))
    with pytest.raises(UnsupportedError, match="not of 48"):
        ActivationFormat("fp8", 48)
    with pytest.raises(ValueError, match="an element among"):
        ActivationFormat("int4")
