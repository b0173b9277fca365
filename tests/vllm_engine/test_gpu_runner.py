"""The plugin's runner, which replays the steps of a request that decodes alone."""

import os

import pytest
import torch
import transformers

import lowbit
from vllm_engine.gpu import COMPILED, assert_close, serve
from vllm_engine.harness import PROMPTS

pytestmark = pytest.mark.gpu

COUNTED = {"counted": "lowbit_kernels.persistent.decode"}  # once at the start, and once for each recording


@pytest.fixture(autouse=True)
def on_hopper(in_this_process, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.setenv("LOWBIT_KERNELS", "1")


@pytest.mark.parametrize("family", ["bitnet", "bitnet-narrow", "llama-scaled", "mistral", "qwen2", "qwen3"])
def test_a_request_is_alone_before_and_after_another(models, family):
    folder = models.compressed(family, "ternary" if "bitnet" in family else "rtn4")
    arrivals = [(0, {"max_tokens": 50}), (8, {"max_tokens": 4})]  # the first crosses a page
    served = serve(folder, COMPILED, PROMPTS[1:3], arrivals, **COUNTED)
    assert served.calls == 3
    assert_close(served, folder)


def test_a_recorded_sampler_draws_what_vllms_would(models):
    drawn = {"temperature": 0.8, "seed": 1, "max_tokens": 30}
    unrecorded = drawn | {"logit_bias": {5: 0.0}}
    filtered = drawn | {"top_k": 3, "frequency_penalty": 2.0}
    samplings = [drawn, unrecorded, drawn | {"seed": 2}, filtered]
    folder, arrivals = models.compressed("qwen3", "rtn4"), [(40 * i, each) for i, each in enumerate(samplings)]
    served = serve(folder, COMPILED | {"enable_prefix_caching": False}, PROMPTS[1:2] * 4, arrivals, **COUNTED)
    first, same, reseeded, narrowed = served.sequences
    assert served.calls == 5 and first == same and first not in (reseeded, narrowed)
    assert_close(served, folder)


def test_a_long_request_goes_back_to_vllm(models, monkeypatch):
    monkeypatch.setattr("lowbit_vllm.one_launch.LONGEST", 20)
    served = serve(
        folder := models.compressed("qwen3", "rtn4"), COMPILED, PROMPTS[:1], [(0, {"max_tokens": 40})], **COUNTED
    )
    assert served.calls == 2
    assert_close(served, folder)


def test_speculative_decoding_stays_with_vllm(models):
    speculation = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 3}}
    served = serve(folder := models.compressed("bitnet", "ternary"), COMPILED | speculation, PROMPTS[:1], **COUNTED)
    assert served.calls == 0
    assert_close(served, folder)


@pytest.mark.skipif("TRAINED_MODEL" not in os.environ, reason="needs a small trained model in TRAINED_MODEL")
def test_a_trained_model_answers(out):
    lowbit.compress(os.environ["TRAINED_MODEL"], {"quantize": {"bits": 8, "group_size": 64}}, out, verify=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    chat = [{"role": "user", "content": "What is the capital of France? Tell me about it."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    served = serve(out, COMPILED | {"max_model_len": 256}, [prompt], [(0, {"max_tokens": 100})], **COUNTED)
    print(answer := tokenizer.decode(served.sequences[0]))
    assert served.calls == 2 and "Paris" in answer
    assert_close(served, out)
