"""llm-compressor's RTN and GPTQ. Run it with a Python that has llm-compressor.

python compressor/benchmarks/peer.py MODEL OUT [--group 64] [--asymmetric] [--gptq TEXT --samples 32]
python compressor/benchmarks/peer.py MODEL OUT --scheme NVFP4 --text TEXT
"""

import argparse
import json
from pathlib import Path
from typing import Any

from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme
from llmcompressor import model_free_ptq, oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier

LENGTH = 512


def calibrated(model: str, output: str, modifier: Any, text: Path, samples: int) -> None:
    from datasets import Dataset
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer(text.read_text()[: samples * LENGTH * 10], add_special_tokens=False).input_ids
    windows = [ids[i * LENGTH : (i + 1) * LENGTH] for i in range(samples)]
    oneshot(
        model=AutoModelForCausalLM.from_pretrained(model),
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * LENGTH] * samples}),
        recipe=modifier,
        num_calibration_samples=samples,
        max_seq_length=LENGTH,
        output_dir=output,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--group", type=int, default=128)
    parser.add_argument("--asymmetric", action="store_true")
    parser.add_argument("--gptq", type=Path, metavar="TEXT")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--scheme", help="a preset, rounded to nearest; +KV adds an FP8 cache")
    parser.add_argument("--targets", type=json.loads, default=["Linear"], metavar="JSON")
    parser.add_argument("--text", type=Path, help="for the scales of --scheme")
    options = parser.parse_args()

    weights = QuantizationArgs(num_bits=4, group_size=options.group, symmetric=not options.asymmetric)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    if options.scheme:
        scheme = preset_name_to_scheme(options.scheme.removesuffix("+KV"), options.targets)
        if scheme.weights.type == "int":
            scheme.weights = QuantizationArgs(num_bits=scheme.weights.num_bits, group_size=options.group)
        cache = QuantizationArgs(num_bits=8, type="float", strategy="tensor") if "+KV" in options.scheme else None
        modifier = QuantizationModifier(config_groups={"all": scheme}, ignore=["lm_head"], kv_cache_scheme=cache)
        calibrated(options.model, options.output, modifier, options.text, options.samples)
    elif options.gptq:
        modifier = GPTQModifier(config_groups={"all": scheme}, ignore=["lm_head"])
        calibrated(options.model, options.output, modifier, options.gptq, options.samples)
    else:
        model_free_ptq(options.model, options.output, scheme=scheme, ignore=["lm_head", "model.embed_tokens"])


if __name__ == "__main__":
    main()
