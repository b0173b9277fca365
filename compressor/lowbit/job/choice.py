"""Choose a bundled recipe from where the output will run, the model, the data and the machine."""

import torch

from lowbit.checkpoint.data import CPU
from lowbit.errors import InputError
from lowbit.models.stored import StoredModel
from lowbit.reporting.reports import RecipeChoice
from lowbit.targets import DEFAULT, PROGRAMS, TARGETS
from lowbit.targets.base import Target

_SPEECH_KEYS = ("num_mel_bins", "input_feat_per_channel", "conv_dim")  # of Whisper, Speech2Text and wav2vec 2.0
_BYTES_TO_DISTILL = 40  # of a GPU's memory for each weight, so that its code can be trained


def target_of_program(program: str) -> Target:
    """The usual container for a name that `--for` takes."""
    if target := next((target for target in reversed(TARGETS) if program in target.programs), None):
        return target
    raise InputError(f"--for does not know '{program}'. Use {', '.join(PROGRAMS)}.")


def choose_recipe(target: Target | None, model: StoredModel, has_data: bool, device: torch.device) -> RecipeChoice:
    """The choice rests on no timing and no free memory, so a rerun makes the same one, and resumes."""
    name, reason = _suited(target, model, has_data, device)
    return RecipeChoice(name=name, reason=reason)


def _suited(target: Target | None, model: StoredModel, has_data: bool, device: torch.device) -> tuple[str, str]:
    is_speech = any(key in model.config for key in _SPEECH_KEYS)
    if not (target or is_speech):
        return DEFAULT.safe_recipe, "neither --recipe nor --for was given"
    target = target or DEFAULT
    if is_speech and not has_data and "speech" in target.suited_recipes:
        return target.suited_recipes["speech"], "4 bits can ruin a model of speech, unless there is --calibration"
    if not (suited := target.suited_recipes):
        return target.safe_recipe, "it is the usual one for this program"
    family = model.survey().family
    is_ternary = family.trained_ternary or model.ternary.master_weights
    if "ternary" in suited and (is_ternary or any(layer.scheme.is_ternary for layer in model.layers.values())):
        return suited["ternary"], "the model was trained with ternary weights"
    if family.expert_format and family.expert_format in suited:
        return suited[family.expert_format], f"the model's experts were trained in {family.expert_format}"
    if device == CPU and not has_data:
        return target.safe_recipe, "there is no GPU and no --calibration, and it needs neither"

    from lowbit.runtime.language import writes_text
    from lowbit.runtime.lazy_model import LazyModel
    from lowbit.runtime.readouts import Kind, readout_of

    try:
        lazy = LazyModel(model, CPU)
        lazy.check_blocks()
    except InputError:
        return target.safe_recipe, "lowbit cannot run this model, and so cannot calibrate it"
    readout = readout_of(lazy)
    writes = writes_text(lazy.model) and readout is not None and readout.kind == Kind.LANGUAGE_MODEL
    if not (writes or has_data):
        return target.safe_recipe, "there is no --calibration, and this model cannot write its own"
    weights = sum(spec.size for spec in lazy.specs.values())
    if "distilled" in suited and writes and weights * _BYTES_TO_DISTILL <= _gpu_memory(device):
        return suited["distilled"], "it is the most accurate, and the GPU has room to distill this model"
    reason = "it calibrates on your data" if has_data else "it is the most accurate that needs no training"
    return suited.get("calibrated", target.safe_recipe), reason


def _gpu_memory(device: torch.device) -> int:
    return 0 if device == CPU else torch.cuda.get_device_properties(device).total_memory
