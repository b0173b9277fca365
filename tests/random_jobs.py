"""Random jobs across families, sources, grids, methods, budgets and targets.

Each must be refused before the heavy work, or give an output that its claimed readers load rightly.
`python tests/random_jobs.py FIRST LAST` runs those seeds, and prints a line for each. Seeds from 1000 on also vary the
container, the kind of budget and the data.
"""

import json
import random
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import transformers

import any_family
import exl3_models
import llama_cpp
import lowbit
import tiny
from any_family import drift, logits, stock
from lowbit_kernels import viterbi

FAMILIES = [
    *("llama", "qwen3", "gemma3_text", "phi3", "olmo2", "falcon", "qwen3_5_text", "nemotron_h", "llava", "t5"),
    *("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "granitemoe"),
]
GGUF_FAMILIES = ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "mixtral", "qwen3_moe"]
GGUF_SETTINGS = {"query_pre_attn_scalar": 16, "norm_topk_prob": True, "intermediate_size": 256}
GGUF_TYPES = ["q8_0", "q6_k", "q5_k", "q4_k", "q5_0", "q4_1", "q4_0", "iq4_nl", "mxfp4"]
GRIDS = [
    *({"bits": bits} for bits in (3, 4, 4, 5, 8)),
    {"bits": 4, "symmetric": "auto", "group_size": 32},
    {"bits": 6, "symmetric": False, "group_size": "channel"},
    {"bits": 4, "activations": "token"},
    {"bits": 4, "activations": "token", "activation_type": "fp8"},
    *({"type": kind, "activations": inputs} for kind in ("int", "fp8") for inputs in ("token", "tensor")),
    {"type": "fp8"},
    {"type": "fp8", "group_size": "128x128", "activations": "group"},
    *({"type": kind, "activations": inputs} for kind in ("nvfp4", "mxfp4", "mxfp8") for inputs in ("none", "group")),
]
CONTAINERS = {  # with families that each takes, and one that it does not
    "gguf": (GGUF_FAMILIES, [{"type": x} for x in ("iq4_xs", "q3_k", "iq3_s", "iq3_xxs", "q2_k", "iq2_s", "iq2_xs")]),
    "mlx": (
        ["llama", "qwen3", "phi3", "mixtral", "qwen3_moe", "granitemoe", "gpt_oss", "qwen3_5_text", "falcon"],
        [*({"bits": bits} for bits in (3, 4, 5, 6, 8)), {"bits": 4, "group_size": 32}, {"type": "mxfp4"}],
    ),
    "exl3": (["llama", "qwen3", "phi3", "gemma3_text", "mixtral", "qwen3_moe", "gpt_oss"], [{"bits": 8}]),
}
BUDGETS = [{"kl": 0.05}, {"memory": "1GB", "context": 64}, {"size": "1.5MB"}, {"bits": 4.5}]
HEAVY_STAGES = ("Balancing", "Calibrating", "Compressing", "Distilling", "Measuring layers", "Running the source")


@dataclass
class Job:
    family: str
    recipe: dict
    source_recipe: str | None  # the source is itself compressed
    data: str | None = None  # text or chats

    @property
    def is_gguf(self):
        return self.recipe.get("format") == "gguf"


class Stages(lowbit.Progress):
    def __init__(self):
        self.started = []

    def start(self, stage, *_):
        self.started.append(stage)


def random_job(seed):
    job = first_job(seed)
    if seed < 1000:
        return job
    dice, recipe = random.Random(-seed), job.recipe
    if format := dice.choice([*CONTAINERS, None]):
        families, grids = CONTAINERS[format]
        recipe = {key: recipe[key] for key in recipe.keys() & {"calibration", "equalize", "distill", "ignore"}}
        recipe |= {"format": format, "quantize": dice.choice(grids) | {"method": dice.choice(["rtn", "gptq"])}}
        job = replace(job, family=dice.choice(families))
    if dice.random() < 0.4 and format != "exl3":  # the search that stands in for Viterbi's needs 8 bits
        recipe |= {"budget": dice.choice(BUDGETS)}
    return replace(job, recipe=recipe, data=dice.choice([None, "text", "chats"]))


def data_file(kind, folder):
    texts = [f"{tiny.as_words(tiny.random_ids(24, seed))} the end of line {seed}" for seed in range(40)]
    turns = ([{"role": "user", "content": text[:30]}, {"role": "assistant", "content": text}] for text in texts)
    rows = [{"text": text} for text in texts] if kind == "text" else [{"messages": chat} for chat in turns]
    (path := folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return path


def first_job(seed):
    dice = random.Random(seed)
    is_gguf = dice.random() < 0.2
    grid = {"type": dice.choice(GGUF_TYPES)} if is_gguf else dice.choice(GRIDS)
    recipe = {
        "quantize": grid | {"method": dice.choice(["rtn", "rtn", "imatrix", "gptq"])},
        "calibration": {"samples": 4, "length": 32},
    }
    if is_gguf:
        recipe["format"] = "gguf"
    extras = [
        (0.5, {"equalize": True}),
        (0.2, {"distill": {"steps": 2, "batch": 2, "train": dice.choice(["scales", "all"])}}),
        (0.3 if "bits" in grid or is_gguf else 0.03, {"budget": {"bits": 5.5, "choices": [4, 5, 6, 8]}}),
        (
            0.3 if grid.get("type") in ("int", "fp8") else 0.05,
            {"prune": {"method": dice.choice(["wanda", "sparsegpt"])}},
        ),
        (
            0.2,
            {
                "overrides": [
                    {
                        "match": r"re:.*(layers|block|h)\.1\.",
                        "quantize": {"type": "q8_0"} if is_gguf else dice.choice(GRIDS),
                    }
                ]
            },
        ),
        (0.15, {"ignore": [dice.choice(["*.0.*", "*.down_proj", "*.experts.*"])]}),
        (0.15, {"head": {"bits": 8}}),
        (0.1, {"embeddings": {"bits": 8}}),
        (0.1, {"kv_cache": "fp8"}),
    ]
    for chance, keys in extras:
        if dice.random() < chance:
            recipe |= keys
    source_recipe = dice.choice(["rtn8", "w8a8-fp8", "nvfp4"]) if dice.random() < 0.2 else None
    return Job(dice.choice(GGUF_FAMILIES if is_gguf else FAMILIES), recipe, source_recipe)


@mock.patch.object(viterbi, "encode", exl3_models.greedy_search)
def run(job, scratch):
    """Returns the refusal, if there is one. Raises if a claim is false."""
    original = source = scratch / "original"
    if job.is_gguf:
        llama_cpp.save(original, job.family, **tiny.FAMILIES[job.family] | GGUF_SETTINGS)
    else:
        any_family.save(original, job.family)
        if job.data:
            tiny.add_tokenizer(original)
    options = {"calibration": job.data and data_file(job.data, scratch), "device": "cpu", "progress": Stages()}
    options |= {} if "kl" in job.recipe.get("budget", ()) else {"max_kl": "none"}
    output, expanded, stages = scratch / "output", scratch / "dense", options["progress"]
    try:
        if job.source_recipe:
            lowbit.compress(original, job.source_recipe, source := scratch / "source", device="cpu")
        report = lowbit.compress(source, job.recipe, output, **options)
    except lowbit.InputError as refusal:
        assert not output.exists() and not any(stage.startswith(HEAVY_STAGES) for stage in stages.started), refusal
        return refusal
    assert report.ok and lowbit.verify(output, source=source).ok
    lowbit.decompress(output, expanded, device="cpu")
    dense = stock(job.family, expanded)
    expected = logits(dense)
    any_family.assert_weights_resemble(dense, stock(job.family, original))
    if "prune" not in job.recipe:
        schemes = [*report.schemes, *(lowbit.inspect(source).schemes if job.source_recipe else ())]
        any_family.assert_follows_source(expected, job.family, original, schemes)

    # The decompressed model rounds neither its activations nor its cache.
    rounded = " ".join(use.scheme for use in report.schemes if "activations" in use.scheme)
    limit = 0.6 if "fp4" in rounded else 0.3 if rounded or "kv_cache" in job.recipe else 0.1
    if job.is_gguf:
        assert (
            not shutil.which("llama-perplexity") or llama_cpp.distance(llama_cpp.gguf_in(output), dense.float()) < 0.15
        )
        return None
    assert drift(logits(lowbit.load(output, device="cpu")), expected) < limit
    if any(reader.name == "transformers" and reader.loads for reader in report.readers):
        assert drift(logits(stock(job.family, output), use_cache="kv_cache" in job.recipe), expected) < limit
    return None


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wrong = []
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        with tempfile.TemporaryDirectory() as scratch:
            try:
                refusal = run(random_job(seed), Path(scratch))
                print(seed, f"refused: {refusal!s:.200}" if refusal else "right", flush=True)
            except Exception as error:
                wrong.append(seed)
                print(seed, f"WRONG: {error!r:.300} in {random_job(seed)}", flush=True)
    print(f"{len(wrong)} wrong", *wrong)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
