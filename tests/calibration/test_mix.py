"""The user's text is mixed with the source's own, or with the bundled text where that would be slow."""

from unittest.mock import Mock

import pytest
import tokenizers
import torch
import transformers

import lowbit
import tiny
from lowbit.api.common import open_output
from lowbit.calibration.mix import SLOW_TO_WRITE, plan_mix
from lowbit.calibration.sampling import write_varied
from lowbit.checkpoint.data import CPU
from lowbit.data import varied
from lowbit.data.text import read_documents
from lowbit.job import distilled
from lowbit.runtime import lazy_model
from lowbit.training.training_set import plan_training_set
from lowbit.verification import samples

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def chatter(tmp_path_factory):
    """It reads bytes, and has a chat template."""
    folder = tiny.save(tmp_path_factory.mktemp("models") / "chatter", vocab_size=256)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def lazy(folder):
    return lazy_model.LazyModel(open_output(folder)[0], CPU)


@pytest.mark.parametrize(("own", "given"), [(0.75, 4), (0.5, 8), (0, 16)])
def test_every_start_of_the_windows_has_the_stated_share(talker, text, own, given):
    mix = plan_mix(lazy(talker), read_documents(text), 16, 32, own)
    users = tiny.random_ids(3000)[: given * 32].view(given, 32).tolist()
    is_given = [window in users for window in mix.windows(lazy(talker), 0, lowbit.Progress()).tolist()]
    assert (len(is_given), sum(is_given), sum(is_given[:8]), mix.warnings) == (16, given, given // 2, ())


def test_the_source_continues_documents_and_answers_prompts_in_its_template(chatter):
    windows = write_varied(lazy(chatter), 6, 200, 0, lowbit.Progress())
    texts, bundle = transformers.AutoTokenizer.from_pretrained(chatter).batch_decode(windows), varied._bundle()
    assert all(any(text[2:4] in document for document in bundle["documents"]) for text in texts[0::3])
    prompts = [text.removeprefix("[user]").partition("[assistant]")[0] for text in texts[1::3]]
    assert len({*prompts} & {*bundle["prompts"]}) == 2


def test_the_bundled_text_stands_in_for_a_source_that_would_write_slowly(chatter, text, out, monkeypatch):
    monkeypatch.setattr(lazy_model, "HOST_RESIDENT_BYTES", 0)
    for documents, bundled in ((read_documents(text), 6), (None, 8)):
        mix = plan_mix(lazy(chatter), documents, 8, 64, 0.75)
        assert (mix.shape, len(mix.bundled), mix.to_write, mix.warnings) == ((8, 64), bundled, 0, (SLOW_TO_WRITE,))
    recipe = {"quantize": {"method": "gptq"}, "calibration": {"samples": 8, "length": 64}}
    assert SLOW_TO_WRITE in lowbit.compress(chatter, recipe, out, device="cpu").warnings


def test_the_bundled_text_is_not_what_the_gate_scores():
    words = (samples.resources.files(samples.__package__) / "passages.txt").read_text("utf-8").split()
    bundle = " ".join(str(varied._bundle()).split())
    assert not any(" ".join(words[i : i + 7]) in bundle for i in range(len(words) - 7))


@pytest.mark.parametrize(("places", "given_places"), [(80, 20), (4000, 4 * 77)])
def test_distillation_trains_on_the_share_and_never_on_what_is_held_out(talker, text, places, given_places):
    training_set = plan_training_set(lazy(talker), read_documents(text), places, 32, 0.75)
    is_given = training_set.uses < len(training_set.mix.given) + training_set.own_held_out
    assert (len(training_set.uses), int(is_given.sum()), training_set.held_out) == (places, given_places, 16)
    assert torch.equal(training_set.uses.unique(), torch.arange(16, training_set.mix.shape[0]))
    assert bool(training_set.mix.warnings) == (places == 4000)


def test_the_bundled_text_stands_in_where_generation_fails(chatter, text, monkeypatch):
    def fail(*_, **__):
        raise NotImplementedError

    monkeypatch.setattr(transformers.GenerationMixin, "generate", fail)
    model = lazy(chatter)
    windows = plan_mix(model, read_documents(text), 4, 64, 0.75).windows(model, 0, lowbit.Progress())
    assert len(windows) == 4 and "The Hanseatic" in transformers.AutoTokenizer.from_pretrained(chatter).decode(
        windows[0]
    )


@pytest.mark.parametrize(("format", "many_codes", "written"), [("exl3", 1, 20), ("exl3", 4e9, 80), ("auto", 1, 80)])
def test_only_a_large_trellis_model_uses_its_own_text_again(talker, out, monkeypatch, format, many_codes, written):
    monkeypatch.setattr(distilled, "MANY_CODES", many_codes)
    spy = Mock(wraps=plan_training_set)
    monkeypatch.setattr(distilled, "plan_training_set", spy)
    recipe = {"format": format, "quantize": {"bits": 4}, "distill": {"steps": 10}, "calibration": {"length": 16}}
    lowbit.compress(talker, recipe, out, dry_run=True, device="cpu")
    planned = plan_training_set(*spy.call_args.args)
    assert planned.mix.to_write == 16 + written and planned.uses.bincount()[16:].tolist() == [80 // written] * written
