"""EXL3 folders with random codes, a decoder that follows the format's definition, and a quick search for jobs."""

import shutil

import torch
import transformers
from torch.nn.functional import pad

import tiny
from lowbit_kernels import trellis

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "initializer_range": 0.1}
SYLVESTER = torch.tensor([[(-1) ** (i & j).bit_count() for j in range(128)] for i in range(128)]).double() / 128**0.5
MARKERS = {"mul1": 0x83DCD12D - 2**32, "mcg": 0xCBAC1FED - 2**32}


def parts_of(leaf, rows, columns):
    """The layers that exllamav3 makes of a matrix of Phi-3, with their rows."""
    if leaf == "qkv_proj":
        return {"q_proj": columns, "k_proj": (rows - columns) // 2, "v_proj": (rows - columns) // 2}
    return {"gate_proj": rows // 2, "up_proj": rows // 2} if leaf == "gate_up_proj" else {leaf: rows}


def with_random_codes(source, folder, book="mul1", rates=(), signs=False, apart=False):
    """As exllamav3 writes one. `rates` go by the last part of a name: the default is 3, and None leaves it dense."""
    shutil.copytree(source, folder)
    torch.manual_seed(0)

    def code(tensors, name, matrix, rate):
        rows, columns = (side + -side % 128 for side in matrix.shape)
        tensors[f"{name}.trellis"] = torch.randint(2**16, (columns // 16, rows // 16, int(16 * rate))).short()
        for side, size, gain in (("su", columns, matrix.float().std()), ("sv", rows, 1)):
            if signs:
                tensors[f"{name}.{side}"] = torch.randint(2**16, (size // 16,)).short()
            else:
                tensors[f"{name}.{side}h"] = (torch.randn(size) * gain).half()
        if book in MARKERS:
            tensors[f"{name}.{book}"] = torch.tensor(MARKERS[book], dtype=torch.int32)
        if f"{name}.bias" in tensors:
            tensors[f"{name}.bias"] = pad(tensors[f"{name}.bias"], (0, rows - len(matrix))).half()

    def code_all(tensors):
        tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
        for name in [name.removesuffix(".weight") for name in tensors if tensors[name].ndim == 2]:
            parent, _, leaf = name.rpartition(".")
            if leaf in ("embed_tokens", "gate") or not (rate := dict(rates).get(leaf, 3)):
                continue
            whole = tensors.pop(f"{name}.weight")
            parts = parts_of(leaf, *whole.shape) if apart else {leaf: len(whole)}
            for part, matrix in zip(parts, whole.split([*parts.values()]), strict=True):
                code(tensors, f"{parent}.{part}".lstrip("."), matrix, dict(rates).get(part, rate))

    tiny.edit_tensors(folder, code_all)
    block = {"quant_method": "exl3", "bits": 3.0, "head_bits": 3, "codebook": book}
    tiny.edit_json(folder / "config.json", lambda config: config.update(quantization_config=block))
    return folder


def matrix_of(tensors, name):
    """In float64, with its padding."""

    def scales(side):
        if f"{name}.{side}h" in tensors:
            return tensors[f"{name}.{side}h"].double()
        return torch.tensor(
            [-1 if word >> j & 1 else 1 for word in tensors[f"{name}.{side}"].tolist() for j in range(16)]
        )

    book = next((book for book in MARKERS if f"{name}.{book}" in tensors), "3inst")
    values = trellis.values(tensors[f"{name}.trellis"], book).double()
    left, right = (torch.block_diag(*[SYLVESTER] * (side // 128)) for side in values.shape)
    return (scales("su")[:, None] * (left @ values @ right) * scales("sv")).t()


def decoded_tensors(folder, source):
    """Under the source's names and in its shapes, with a head of their own."""
    stored, shapes = tiny.tensors(folder), {name: tensor.shape for name, tensor in tiny.tensors(source).items()}
    shapes.setdefault("lm_head.weight", shapes["model.embed_tokens.weight"])

    def whole(name):
        module = name.removesuffix(".weight")
        parent, _, leaf = module.rpartition(".")
        if name in stored:
            return stored[name]
        if f"{module}.trellis" in stored:
            return matrix_of(stored, module)
        return torch.cat(
            [matrix_of(stored, f"{parent}.{x}")[:rows] for x, rows in parts_of(leaf, *shapes[name]).items()]
        )

    return {name: whole(name)[tuple(map(slice, shape))].float() for name, shape in shapes.items()}


def decoded_model(folder, source):
    config = transformers.AutoConfig.from_pretrained(source, tie_word_embeddings=False)
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    tensors = decoded_tensors(folder, source)
    return model_class.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32).eval()


def greedy_search(tiles, bits):
    """Stands in for the Viterbi search, which is too slow on a CPU. It looks no further than the next weight."""
    book, targets = trellis.code_book("mul1", tiles.device).float().view(-1, 2**bits), tiles.reshape(-1, 256)
    states = [targets.new_zeros(len(targets), dtype=torch.long)]
    for position, target in enumerate(targets.t()):
        node = states[-1] % len(book)
        step = 2 ** min(max(16 - (256 - position) * bits, 0), bits)  # the ring must end in the zeros that began it
        states.append(node * 2**bits + (book[node, ::step] - target[:, None]).abs().argmin(1) * step)
    return torch.stack(states[1:], 1).int().view(tiles.shape)
