"""llama.cpp's programs as outside readers, and tiny models with tokenizers of the kinds that it knows."""

import contextlib
import functools
import io
import json
import os
import pydoc_data.topics
import re
import shlex
import socket
import string
import subprocess
import tempfile
import threading
import urllib.request
from collections import Counter

import gguf
import numpy as np
import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import tiny

CORPUS = [line for topic in pydoc_data.topics.topics.values() for line in topic.splitlines() if line][:1500]
ROWS, CONTEXT = 640, 64  # the embedding has more rows than there are tokens
TEMPLATE = "{% for m in messages %}<|user|>{{ m.content }}</s>{% endfor %}"
SIZES = {"vocab_size": ROWS, "initializer_range": 0.12}


def run(program, *arguments):
    done = subprocess.run([f"llama-{program}", *map(str, arguments)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def gguf_in(folder):
    """The language model's file in an output."""
    (file,) = (path for path in folder.glob("*.gguf") if "mmproj" not in path.name)
    return file


def token_ids(file, text):
    (prompt := file.parent.parent / "prompt.txt").write_bytes(text.encode())
    return json.loads(run("tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape", "--log-disable"))


def keys(folder):
    """The metadata of an output."""
    return {name: field.contents() for name, field in gguf.GGUFReader(gguf_in(folder)).fields.items()}


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return "{}:{}".format(*listener.getsockname())


@contextlib.contextmanager
def serving(command, address, health, **options):
    """Runs a server on loopback, and gives a function that asks it for a path, with a JSON body if there is one."""

    def ask(path, **body):
        request = urllib.request.Request(f"http://{address}{path}", json.dumps(body).encode() if body else None)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as answer:
            return json.load(answer)

    def is_up():
        with contextlib.suppress(OSError):
            return bool(ask(health))

    with tempfile.TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log, **options) as server:
        try:
            while not is_up():
                assert server.poll() is None, log.seek(0) or log.read()[-3000:].decode(errors="replace")
                threading.Event().wait(0.05)  # the hub's tests replace time.sleep
            yield ask
        finally:
            server.terminate()


def server(command, environment=None, **options):
    """Runs a `llama-server` command."""
    host, port = (address := free_address()).split(":")
    arguments = [*shlex.split(command), "--host", host, "--port", port, "--threads", "1"]
    return serving(arguments, address, "/health", env=os.environ | (environment or {}), **options)


def predictions(file):
    """The tokens of one window, and llama.cpp's log-probabilities after each of its second half but the last."""
    (text := file.parent.parent / "text.txt").write_text("\n".join(CORPUS[:40]))
    saved = text.with_suffix(".bin")
    options = ["-c", CONTEXT, "-b", CONTEXT, "--chunks", 1, "-t", 1, "--no-warmup", "--save-all-logits", saved]
    run("perplexity", "-m", file, "-f", text, *options)
    data = saved.read_bytes()
    tokens = torch.tensor(np.frombuffer(data, "<i4", CONTEXT, 20).tolist())
    rows = np.frombuffer(data, [("step", "<f4"), ("least", "<f4"), ("steps", "<u2", ROWS)], offset=20 + 4 * CONTEXT)
    return tokens, torch.tensor(rows["least"][:, None] + rows["step"][:, None] * rows["steps"])


@torch.no_grad()
def distance(file, model):
    """Between llama.cpp's logits for a file and those of a transformers model, as a share of their spread."""
    tokens, found = predictions(file)
    expected = model(tokens[None]).logits[0, CONTEXT // 2 : -1].float()
    expected = expected.clamp(min=expected.amax(1, keepdim=True) - 16)  # as llama.cpp saves them
    found, expected = (x - x.mean(1, keepdim=True) for x in (found, expected))
    return float(((found - expected).norm(dim=1) / expected.norm(dim=1)).quantile(0.75))  # rounding reroutes a few


@functools.cache
def byte_level(expressions=(), whole_words=False, adds_start=False):
    """As JSON. With no `expressions`, it splits text as GPT-2 does."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<s>", "</s>", "<|user|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    # Trained on text that is not split, it has tokens across every boundary, so a wrong rule gives other ids.
    tokenizer.train_from_iterator([*CORPUS[:300], *["I'M it's 12345 HelloWorld a/b.\n\n  x"] * 200], trainer)
    steps = [pre_tokenizers.Split(Regex(expression), "isolated") for expression in expressions]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not expressions)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, last]), decoders.ByteLevel()
    tokenizer.add_tokens(["<think>"])
    if adds_start:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def add_tokenizer(folder, serialized=None, **settings):
    tokenizer = Tokenizer.from_str(serialized or byte_level())
    special = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE} | settings
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    return folder


def add_sentencepiece(folder, **options):
    """Returns SentencePiece's own tokenizer."""
    model = io.BytesIO()
    options |= {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=600, byte_fallback=True, minloglevel=2, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def add_word_piece(folder, **settings):
    """BERT's, as a `vocab.txt`."""
    words = Counter(re.findall(r"[a-z]+", " ".join(CORPUS).lower()))
    letters = [*string.ascii_lowercase, *string.digits]
    pieces = [*letters, *string.punctuation, *(f"##{piece}" for piece in [*letters, "ing", "ed", "tion"])]
    tokens = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]", *pieces, *(word for word, _ in words.most_common(400))]
    (folder / "vocab.txt").write_text("\n".join(dict.fromkeys(tokens)))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "BertTokenizer", **settings}))
    return folder


def save_saying(folder, token):
    """A Llama, with no tokenizer, that predicts one token whatever it reads."""
    model = tiny.build(**SIZES, max_position_embeddings=512).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = model.lm_head.weight[token, 0] = 50
    model.save_pretrained(folder)
    return folder


def save(folder, kind="llama", **settings):
    return add_tokenizer(tiny.save(folder, kind, **SIZES | settings))
