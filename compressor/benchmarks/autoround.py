"""AutoRound's 4 bits at its default 200 iterations. Run it with a Python that has auto-round.

python compressor/benchmarks/autoround.py MODEL OUT --text TEXT [--group 64]
"""

import argparse
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoTokenizer

LENGTH = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--group", type=int, default=64)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--iterations", type=int, default=200)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    ids = tokenizer(options.text.read_text(), add_special_tokens=False, return_tensors="pt").input_ids
    tuning = AutoRound(
        options.model,
        scheme="W4A16",
        group_size=options.group,
        iters=options.iterations,
        dataset=list(ids.split(LENGTH, 1)[: options.samples]),
        nsamples=options.samples,
        seqlen=LENGTH,
        enable_torch_compile=False,
    )
    tuning.quantize_and_save(options.output, format="llm_compressor")


if __name__ == "__main__":
    main()
