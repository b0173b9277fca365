"""What quality is measured on: the user's data, the source's own text, or a little that comes with lowbit."""

import contextlib
import itertools
import math
from importlib import resources

import torch

from lowbit.calibration.sampling import sample_windows, vocabulary_size
from lowbit.data.records import Chat, media_of
from lowbit.data.samples import CANDIDATES, Encoder
from lowbit.data.text import Text, as_text, start_tokens
from lowbit.data.varied import varied_text
from lowbit.errors import InputError
from lowbit.models.skeleton import quietly
from lowbit.models.stored import StoredModel
from lowbit.reporting.progress import Progress
from lowbit.reporting.reports import BUNDLED_TEXT, OWN_TEXT, RANDOM_TOKENS
from lowbit.runtime.language import load_tokenizer, longest_context, reads_text
from lowbit.runtime.lazy_model import LazyModel
from lowbit.runtime.readouts import Kind, Readout
from lowbit.runtime.samples import Sample, as_samples
from lowbit.verification.quality import Evaluation

# (samples, tokens in each). The model writes one token at a time, so its own text has more and shorter windows.
WINDOWS, OWN_WINDOWS, CHATS, PASSAGES = (8, 1024), (16, 128), (32, 1024), (128, 256)
SEED = 2**31  # past every calibration seed, so that the text was never trained on; torch keeps only 32 bits
_BUNDLED_TOKENS = 64  # of each passage
_FEWEST_DISTINCT = 16  # fewer tokens than this in all the passages: the tokenizer is not made for such text
_SHOWN_CHARACTERS = 300


def plan_evaluation(
    source: LazyModel,
    readout: Readout,
    data: Text | None,
    progress: Progress,
    number: int | None = None,
    context: int | None = None,
) -> Evaluation:
    """Without `data`, a language model writes the text now, and any other model gets the bundled one."""
    longest = longest_context(source.model) or math.inf
    if context and context > longest:
        raise InputError(f"--context {context} is past the model's {longest} positions. Use a shorter one.")
    is_language = readout.kind == Kind.LANGUAGE_MODEL
    if data is None and not (is_language and reads_text(source.model)):
        return bundled_evaluation(source, readout, progress)
    is_separate = data is not None and (not is_language or _has_chats(source, data))
    usual = PASSAGES if not is_language else CHATS if is_separate else WINDOWS if data else OWN_WINDOWS
    number, length = number or usual[0], context or int(min(usual[1], longest))
    if data is None or not is_separate:
        samples = as_samples(sample_windows(source, data, number, length, SEED, progress))
    else:
        number = math.ceil(number / CANDIDATES) * CANDIDATES if readout.kind == Kind.RERANKER else number
        if not (samples := [*itertools.islice(Encoder(source, length).samples(data), number)]):
            raise InputError(f"{data.name} has too few passages. Give a hundred or more.")
    return Evaluation(source, readout, samples, data.name if data else OWN_TEXT, progress)


def _has_chats(source: LazyModel, data: Text) -> bool:
    """An encoder-decoder has no turns, so it takes a chat as running text."""
    documents, model = data.start(*WINDOWS), source.model
    has_turns = not model.config.is_encoder_decoder and any(isinstance(document, Chat) for document in documents)
    return has_turns or any(map(media_of, documents)) or not reads_text(model)


def bundled_evaluation(source: LazyModel, readout: Readout, progress: Progress) -> Evaluation:
    if not reads_text(source.model):
        raise InputError(f"{type(source.model).__name__} reads no text. Give images or audio with --eval-data.")
    return Evaluation(source, readout, *bundled_samples(source), progress)


def bundled_samples(lazy: LazyModel) -> tuple[list[Sample], str]:
    """Short passages, or else seeded random tokens for a model that cannot read them; and which of the two."""
    passages = resources.files(__package__).joinpath("passages.txt").read_text("utf-8").split("\n%\n")
    length, vocabulary = min(_BUNDLED_TOKENS, longest_context(lazy.model) or _BUNDLED_TOKENS), vocabulary_size(lazy)
    encoder = Encoder(lazy, length)
    with contextlib.suppress(InputError), quietly():
        if encoder.takes_windows:
            rows = [start_tokens(encoder.tokenizer) + encoder.ids(text) for text in passages]
            samples = as_samples(torch.tensor([row[: min(length, *map(len, rows))] for row in rows]))
        else:
            samples = [*encoder.samples(Text(BUNDLED_TEXT, itertools.chain(varied_text("prompts"), passages)))]
        tokens = torch.cat([sample.tokens[0] for sample in samples])
        if len(tokens.unique()) >= _FEWEST_DISTINCT and tokens.max() < vocabulary:
            return samples, BUNDLED_TEXT
    shape = len(passages) if encoder.takes_windows else 4 * CANDIDATES, length
    return as_samples(torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0))), RANDOM_TOKENS


def show_first_sample(purpose: str, data: Text, source: StoredModel, progress: Progress) -> None:
    first = next((document for document in data if isinstance(document, Chat) or document.strip()), "")
    if media := media_of(first):
        words = f"{media[0].kind} of {media[0].where}"
    else:
        words = as_text(first, load_tokenizer(source.checkpoint), data.name)
    progress.sample(purpose, words[:_SHOWN_CHARACTERS])
