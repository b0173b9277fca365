"""Tiny models with a draft (MTP) layer, under the names of the published checkpoints. transformers builds none."""

import torch

import any_family
import tiny


def save(folder, case, **keys):
    """Returns the draft's tensors. Its block is a copy of the model's last one with full attention."""
    any_family.save(folder, case, **keys)
    stored, is_qwen = tiny.tensors(folder), case.startswith("qwen")
    last = max(name for name in stored if name.endswith(".self_attn.o_proj.weight")).removesuffix(
        "self_attn.o_proj.weight"
    )
    root = "mtp.layers.0." if is_qwen else f"model.layers.{any_family.BLOCKS}."
    draft = {root + name.removeprefix(last): tensor.clone() for name, tensor in stored.items() if name.startswith(last)}
    norm = draft[f"{root}input_layernorm.weight"]
    join = (0.05 * torch.randn(len(norm), 2 * len(norm))).to(norm.dtype)
    if is_qwen:
        own = {"mtp.fc": join, "mtp.norm": norm, "mtp.pre_fc_norm_embedding": norm, "mtp.pre_fc_norm_hidden": norm}
    else:
        own = {"eh_proj": join, "enorm": norm, "hnorm": norm, "shared_head.norm": norm}
        own |= {"shared_head.head": stored["lm_head.weight"], "embed_tokens": stored["model.embed_tokens.weight"]}
        own = {root + name: tensor for name, tensor in own.items()}
    draft |= {f"{name}.weight": tensor.clone() for name, tensor in own.items()}
    tiny.edit_tensors(folder, lambda tensors: tensors.update(draft))
    if case != "qwen3_next":  # whose config does not mention it
        key = "mtp_num_hidden_layers" if is_qwen else "num_nextn_predict_layers"
        tiny.edit_json(folder / "config.json", lambda config: config.get("text_config", config).update({key: 1}))
    return draft
