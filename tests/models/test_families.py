"""Families that each taught us something, judged by stock transformers. `make sweep` does all the others."""

import json
import re

import pytest
import torch
import transformers

import any_family
import lowbit
import sweep
import tiny
from any_family import drift, logits, stock

IN_TRANSFORMERS = [
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma3", "gemma4", "gemma3n_text", "glm4_moe", "olmo2", "phi"),
    *("deepseek_v32", "glm_moe_dsa", "jamba", "nllb-moe"),  # their code reads a layer's weight
    *("mamba", "mamba2", "gpt_bigcode", "falcon", "t5", "rwkv"),  # and so does their loading
    *("nemotron_h", "falcon_h1", "bamba"),  # an infinity in the config
    *("olmo_hybrid", "param2moe", "kimi_k25"),  # tensors that are converted while loading
    *("llama4", "llama4_text", "lfm2_moe", "marian", "ctrl", "bloom", "bart"),
]
EXPERTS_FOR_VLLM = ["gemma4_moe", "granitemoe", "granitemoehybrid", "qwen3_vl_moe", "mistral4", "aria"]
PARTLY_DENSE = ["gpt_oss", "zamba2", "jetmoe"]
SHORT = {"samples": 8, "length": 16}
GPTQ = {"quantize": {"method": "gptq", "bits": 8}, "calibration": SHORT}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    folders = {}

    def saved(case):
        if case not in any_family.CASES:
            pytest.skip(f"this transformers has no {case}")
        if case not in folders:
            folders[case] = any_family.save(tmp_path_factory.mktemp("family"), case)
        return folders[case]

    return saved


@pytest.mark.parametrize("case", [*IN_TRANSFORMERS, *EXPERTS_FOR_VLLM, *PARTLY_DENSE, "kimi_linear"])
def test_the_report_is_true_and_the_model_right(family, tmp_path, case):
    outcome = sweep.judge(case, family(case), tmp_path)
    assert outcome.transformers == (case in IN_TRANSFORMERS + PARTLY_DENSE)
    assert (outcome.share >= 0.6) == (case not in PARTLY_DENSE)
    assert outcome.vllm or case not in [*EXPERTS_FOR_VLLM, "kimi_linear"]
    listed = sweep.PAGE.read_text().partition(f"## {outcome.heading} (")[2].partition("##")[0]
    assert case in re.split(r"[,\s]+", listed), "run 'make sweep'"


@pytest.mark.parametrize(
    "case", ["t5", "gemma4_moe", "glm_moe_dsa", "zamba2", "nemotron_h", "llama4", "qwen3_5", "xlm"]
)
def test_calibration_and_eval_run_wherever_compress_does(family, tmp_path, case):
    assert not sweep.judge(case, family(case), tmp_path, GPTQ).refused
    report = lowbit.evaluate(tmp_path / "output", family(case), windows=2, context=16, device="cpu")
    assert 0 < report.kl < 0.05


@pytest.mark.parametrize("case", ["t5", "gemma4", "glm_moe_dsa"])
def test_gptq_beats_rounding_where_blocks_are_no_chain(text, tmp_path, case):
    source, held_out, found = tiny.add_tokenizer(any_family.save(tmp_path / "source", case)), tmp_path / "t.txt", {}
    held_out.write_text(tiny.as_words(tiny.random_ids(1000, seed=1)))
    for method in ("rtn", "gptq"):
        recipe = {"quantize": {"method": method, "bits": 4}, "calibration": {"samples": 16, "length": 128}}
        lowbit.compress(source, recipe, tmp_path / method, calibration=text, device="cpu", verify=False)
        found[method] = lowbit.evaluate(tmp_path / method, source, text=held_out, context=128, device="cpu").kl
    assert found["gptq"] < 0.9 * found["rtn"]


def test_a_run_whose_blocks_share_state_resumes_to_the_same_bytes(family, tmp_path, monkeypatch):
    lowbit.compress(family("gemma4"), GPTQ, tmp_path / "whole", device="cpu")

    class Interrupting(lowbit.Progress):
        stage, blocks = "", 0

        def start(self, stage, *arguments):
            self.stage = stage

        def advance(self, amount):
            self.blocks += self.stage == "Calibrating"
            if self.blocks == 3:
                raise KeyboardInterrupt

    monkeypatch.setattr("lowbit.checkpoint.journal._WORK_PER_SAVE", 0)
    with pytest.raises(KeyboardInterrupt):
        lowbit.compress(family("gemma4"), GPTQ, tmp_path / "cut", device="cpu", progress=Interrupting())
    assert lowbit.compress(family("gemma4"), GPTQ, tmp_path / "cut", device="cpu").resumed == "3 finished blocks"
    assert tiny.contents(tmp_path / "cut") == tiny.contents(tmp_path / "whole")


@pytest.mark.parametrize("case", ["t5", "nemotron_h", "gemma3"])
def test_generate_agrees_with_transformers(tmp_path, out, case):
    lowbit.compress(tiny.add_tokenizer(any_family.save(tmp_path / "source", case)), "rtn8", out)
    report = lowbit.generate(out, "w5 w6 w7", max_new_tokens=3, chat=False, device="cpu")
    ids = transformers.AutoTokenizer.from_pretrained(out)("w5 w6 w7", return_tensors="pt").input_ids
    expected = stock(case, out).generate(input_ids=ids, max_new_tokens=3, do_sample=False, decoder_start_token_id=0)
    assert report.token_ids == expected[0, -3:].tolist()


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "llama4_text", "granitemoe", "qwen3_vl_moe"])
def test_experts_that_stay_dense_load_in_transformers(family, tmp_path, case):
    recipe = {"quantize": {"bits": 8}, "ignore": ["*.experts.*"]}
    assert sweep.judge(case, family(case), tmp_path, recipe).transformers
    assert lowbit.verify(tmp_path / "output", source=family(case)).source.status == "passed"


@pytest.mark.parametrize("case", ["granitemoe", "llama4_text", "aria", "gemma4_moe"])
def test_decompress_stacks_the_experts_as_they_were(family, tmp_path, out, case):
    lowbit.compress(family(case), "rtn8", out)
    lowbit.decompress(out, tmp_path / "dense")
    found, expected = tiny.tensors(tmp_path / "dense"), tiny.tensors(family(case))
    assert found.keys() == expected.keys()
    assert all(tiny.distance(found[name], tensor) < 0.02 for name, tensor in expected.items() if tensor.any())


@pytest.mark.parametrize(
    ("case", "name", "why"),
    [
        ("mamba", "backbone.layers.0.mixer.out_proj.weight", "reads its weight"),
        ("deepseek_v32", "model.layers.0.self_attn.indexer.wk.weight", "vLLM builds it dense"),
        ("gemma3n_text", "model.layers.0.altup.modality_router.weight", "vLLM builds it dense"),
        ("gpt_oss", "model.layers.0.mlp.experts.0.gate_up_proj.weight", "recipe mxfp4"),
    ],
)
def test_a_layer_that_stops_a_reader_stays_dense_and_says_why(family, out, case, name, why):
    report = lowbit.compress(family(case), "rtn4", out, dry_run=True)
    assert why in next(group.reason for group in report.dense if name in group.names)
    assert any(why in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("case", "recipe"),
    [("qwen3_5", {"quantize": {"bits": 8}, "ignore": ["*.layers.0.mlp.down_proj"]}), ("qwen3_5_moe", "rtn8")],
)
def test_the_language_model_of_a_multimodal_one_loads_alone(family, out, case, recipe):
    lowbit.compress(family(case), recipe, out)
    alone = stock(case, out, transformers.AutoModelForCausalLM)
    assert drift(logits(alone), logits(stock(case, out))) < 0.02


@pytest.mark.parametrize(
    "change",
    [{"overrides": [{"match": "*.in_proj_z", "quantize": {"bits": 8}}]}, {"ignore": ["*.in_proj_a"]}],
)
def test_pairs_that_vllm_fuses_share_a_scheme(family, out, change):
    with pytest.raises(lowbit.InputError, match="fuse into one matrix"):
        lowbit.compress(family("qwen3_5"), {"quantize": {}} | change, out)


def test_an_infinity_in_the_config_and_experts_with_no_gate(family, out):
    source = family("nemotron_h")
    assert {"__float__": "Infinity"} in json.loads((source / "config.json").read_text())["time_step_limit"]
    report = lowbit.compress(source, "rtn8", out)
    assert {layer.name.rpartition(".")[2] for layer in report.layers if ".experts." in layer.name} == {
        "up_proj",
        "down_proj",
    }
    ours = lowbit.load(source, device="cpu").float()
    torch.testing.assert_close(logits(ours), logits(stock("nemotron_h", source).float()), atol=1e-3, rtol=1e-3)
