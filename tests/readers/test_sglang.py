"""`--for sglang`. The expected verdicts are read from SGLang's source."""

import pytest

import lowbit
import tiny

WIDE = {"hidden_size": 128, "intermediate_size": 128}


def planned(source, recipe, out, **options):
    return lowbit.compress(source, recipe, out, reader="sglang", dry_run=True, **options)


@pytest.mark.parametrize("recipe", ["rtn4-hq", "rtn8", "w8a8-fp8", "w8a8-int8", "nvfp4", "mxfp4"])
def test_what_it_takes_ends_with_its_command(tmp_path, out, recipe):
    verdict = planned(tiny.save(tmp_path / "source", **WIDE), recipe, out).readers[-1]
    assert (verdict.name, verdict.loads, verdict.evidence) == ("SGLang", True, "untested")
    assert verdict.command.startswith("sglang serve")


def test_no_verdict_is_given_unasked(llama, out):
    assert "SGLang" not in [reader.name for reader in lowbit.compress(llama, "rtn4", out, dry_run=True).readers]


@pytest.mark.parametrize(
    ("kind", "sizes", "recipe", "words"),
    [
        ("llama", WIDE, {"quantize": {"bits": 5}}, "4 or 8 bits"),
        ("llama", WIDE, {"quantize": {"group_size": 16}}, "groups of 32"),
        ("llama", WIDE, {"quantize": {}, "embeddings": {"bits": 4}}, "no packed embedding"),
        ("llama", WIDE, "sparse24-magnitude", "2:4"),
        ("llama", WIDE, "ternary", "ternary"),
        ("llama", WIDE, "gguf-q8", "another format"),
        ("llama", {"hidden_size": 192, "intermediate_size": 128}, "rtn4", "no tiles for o_proj, which it runs as 192"),
        ("mixtral", WIDE, {"quantize": {"type": "fp8"}}, "refuses experts"),
        ("smollm3", WIDE, "rtn4", "registry"),
    ],
)
def test_what_it_would_not_load_is_refused(tmp_path, out, kind, sizes, recipe, words):
    source = tiny.add_tokenizer(tiny.save(tmp_path / "source", kind, **sizes))
    with pytest.raises(lowbit.InputError, match=words):
        planned(source, recipe, out)


def test_a_budget_keeps_to_its_widths(tmp_path, out):
    report = planned(tiny.save(tmp_path / "source", **WIDE), "rtn4", out, bits=5.5)
    assert {use.scheme.partition(",")[0] for use in report.schemes} == {"int4", "int8"}
