"""What a GGUF says besides its architecture's keys: its name and type, its origin, its sampling and its tokenizer."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from lowbit.checkpoint.files import read_json
from lowbit.checkpoint.gguf import Blocks
from lowbit.checkpoint.header import Spec
from lowbit.checkpoint.names import MODELFILE, is_projector, type_tag
from lowbit.readers import Contents
from lowbit.reporting.reports import InspectReport
from lowbit.reporting.wording import some
from lowbit.targets.base import ModelMetadata
from lowbit.targets.gguf.ollama import modelfile
from lowbit.targets.gguf.vocabulary import Vocabulary, read_vocabulary

LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
GENERATION = "generation_config.json"
SAMPLING = {  # transformers' setting -> the key under general.sampling, and transformers' default
    **{"temperature": ("temp", 1.0), "top_k": ("top_k", 50), "top_p": ("top_p", 1.0), "min_p": ("min_p", 0.0)},
    "repetition_penalty": ("penalty_repeat", 1.0),
}
_SAMPLERS = "penalties;dry;temperature;top_n_sigma;top_k;typ_p;top_p;min_p;xtc"  # temperature first, as in transformers
_NO_SETTING = re.compile(r"_.*|(bos|eos|pad)_token_id|transformers_version|.*cache.*|output_.*|return_.*|.*compile.*")
_NEUTRAL = [
    *((key, 1) for key in ("num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p")),
    *(("encoder_repetition_penalty", 1), ("max_length", 20)),
]
# llama.cpp's names for files of K types and of IQ types, with the mean bits of a weight in the blocks of such a file.
_K_FILES = {
    **{"Q2_K": 2.63, "Q3_K_S": 3.44, "Q3_K_M": 3.85, "Q4_K_S": 4.5, "Q4_K_M": 4.8},
    **{"Q5_K_S": 5.5, "Q5_K_M": 5.65, "Q6_K": 6.56},
}
_IQ_FILES = {
    **{"IQ2_XXS": 2.06, "IQ2_XS": 2.31, "IQ2_S": 2.56, "IQ2_M": 2.7, "IQ3_XXS": 3.06, "IQ3_XS": 3.3},
    **{"IQ3_S": 3.44, "IQ3_M": 3.6, "IQ4_XS": 4.25, "IQ4_NL": 4.5},
}


@dataclass(frozen=True)
class Description:
    """All that is known of a GGUF before its tensors have their types."""

    name: str  # of the model, fit for a file's name
    keys: dict[str, Any]  # `general.*` and `tokenizer.*`
    warnings: list[str]
    vocabulary: Vocabulary
    sampling: dict[str, Any]

    def file(self, tensors: Mapping[str, Spec]) -> tuple[str, dict[str, Any]]:
        """The name of the file that holds these tensors, and its keys."""
        import gguf

        type = file_type(tensors)
        code = gguf.LlamaFileType["MOSTLY_MXFP4_MOE" if type == "MXFP4" else f"MOSTLY_{type}"]
        return f"{self.name}-{type}.gguf", self.keys | {"general.file_type": int(code)}

    def side_files(self, file: str) -> dict[str, bytes]:
        """The files that programs need beside the GGUF of this name."""
        return {MODELFILE: modelfile(file, self.vocabulary.chat, self.vocabulary.ends, self.sampling)}


def describe(model: ModelMetadata, architecture: str, rows: int) -> Description:
    """`rows` are those of the embedding. A local model is named for its family, since its folder's name is private."""
    import gguf

    generation = read_json(model.files[GENERATION]) if GENERATION in model.files else {}
    vocabulary = read_vocabulary(model.files, [model.config, generation], rows)
    sampling, lost = _sampling(generation or {key: model.config.get(key) for key in ("do_sample", *SAMPLING)})
    if sampling.get("penalty_repeat", 1) != 1:  # transformers counts the whole context, and llama.cpp 64 tokens
        sampling["penalty_last_n"] = model.config.get("max_position_embeddings") or 2048
    warnings = [f"llama.cpp will not apply these generation settings: {some(lost, len(lost))}."] if lost else []
    owner, _, name = (model.hub_id or str(model.config["model_type"])).rpartition("/")
    # llama.cpp applies Phi-3's rule for spaces if it finds this in the name, and fails if the tokens do not fit.
    shown = f"{name} (phi3)" if vocabulary.strips_as_phi3 else re.sub(r"(?i)(phi|jina|bert)-?", r"\1 ", name).strip()
    general = {"architecture": architecture, "type": "model", "name": shown}
    general |= {LICENCE_KEYS[key]: text for key, text in model.licence.items() if text}
    keys: dict[str, Any] = general | {"quantization_version": gguf.GGML_QUANT_VERSION}
    if model.hub_id:
        base = {"name": name, "organization": owner, "repo_url": f"https://huggingface.co/{model.hub_id}"}
        keys |= {"base_model.count": 1} | {f"base_model.0.{key}": text for key, text in base.items() if text}
    return Description(
        _file_stem(name),
        _prefixed("general", keys | _prefixed("sampling", sampling)) | _prefixed("tokenizer", vocabulary.keys),
        vocabulary.warnings + warnings,
        vocabulary,
        sampling,
    )


def _sampling(generation: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The keys under `general.sampling`, and the names of the settings that have none.

    Where the source says nothing of sampling, llama.cpp's own defaults stay.
    """
    stated = {key: value for key, value in generation.items() if value is not None and not _NO_SETTING.fullmatch(key)}
    mode = stated.pop("do_sample", None)
    given = {key: x for key, x in stated.items() if key in SAMPLING and type(x) in (int, float) and -1 <= x < 2**31}
    lost = [key for key, value in stated.items() if key not in given and value and (key, value) not in _NEUTRAL]
    if mode is None and not given:
        return {}, lost
    keys = {name: type(default)(max(given.get(key, default), 0)) for key, (name, default) in SAMPLING.items()}
    return keys | ({"temp": 0.0} if mode is False else {"sequence": _SAMPLERS}), lost


def _prefixed(prefix: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in keys.items()}


def _file_stem(name: str) -> str:
    """A model's name without what `-hf` would take for a type, or for the mark of a file that is no model."""
    name = re.sub(r"(?i)(^|[-._])([it]?q\d_\w+|mxfp4\w*|gguf)(?=$|[-.])", "", name).lstrip("-._") or "model"
    return re.sub(r"mmproj|imatrix|mtp", lambda word: word[0].upper(), name)


def file_type(tensors: Mapping[str, Spec]) -> str:
    """llama.cpp's name for a file like this: of its commonest type's kind, and nearest in bits a weight."""
    packed = {name: spec for name, spec in tensors.items() if isinstance(spec, Blocks)}
    matrices = [spec for name, spec in packed.items() if name.startswith("blk.")] or [*packed.values()]
    weights: Counter[str] = Counter()
    for spec in matrices:
        weights[spec.type] += spec.size // spec.shape[-1] * spec.columns
    commonest, bits = weights.most_common(1)[0][0], 8 * sum(spec.nbytes for spec in matrices) / weights.total()
    files = _K_FILES if commonest.endswith("_K") else _IQ_FILES if commonest.startswith("IQ") else {commonest: bits}
    return min(files, key=lambda name: abs(files[name] - bits))


def server_command(contents: Contents) -> str:
    """The command that serves the GGUF in the folder MODEL."""
    options = [
        f"{'--mmproj' if is_projector(name) else '-m'} MODEL/{shlex.quote(name)}" for name in contents.weight_files
    ]
    return " ".join(["llama-server", *options, *(["--embeddings"] if "modules.json" in contents.files else [])])


def ollama_command(contents: Contents) -> str:
    """The commands that import and run the folder MODEL, on one line."""
    file = _model_file(contents.weight_files)
    return " && ".join(_in_ollama(file, "MODEL", "modules.json" in contents.files))


def usage(repo: str | None, contents: InspectReport) -> dict[str, str]:
    """The card's commands, for a repository or else for the folder MODEL."""
    file = _model_file(contents.weight_files)
    server, type = contents.readers[0].command, type_tag(file)
    if repo:
        server = re.sub(r"( (-m|--mmproj) \S+)+", f" -hf {repo}:{type}" if type else f" -hf {repo}", server)
    if not type:  # from a release that wrote no Modelfile
        return {"With llama.cpp": server}
    folder = repo.rpartition("/")[2] if repo else "MODEL"
    download = [f"hf download {repo} {shlex.quote(file)} {MODELFILE} --local-dir {folder}"] if repo else []
    ollama = [*download, *_in_ollama(file, folder, "--embeddings" in server)]
    return {"With llama.cpp": server, "With Ollama": "\n".join(ollama)}


def _model_file(names: Iterable[str]) -> str:
    return next((name for name in names if not is_projector(name)), "")


def _in_ollama(file: str, folder: str, embeds: bool) -> list[str]:
    type = type_tag(file)
    name = re.sub(r"\W+", "-", file.removesuffix(f"-{type}.gguf").lower(), flags=re.ASCII)[:80] + f":{type}"
    return [f"ollama create {name} -f {folder}/{MODELFILE}", f"ollama run {name}" + " 'A text to embed'" * embeds]
