"""The images and the audio of a data set: how they are recognised, and how they are decoded."""

import base64
import contextlib
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from lowbit.errors import InputError
from lowbit.reporting.wording import first_line, size

LARGEST_FILE = 200_000_000
_SUFFIXES = {
    "image": (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"),
}
_SIGNATURES = {
    "image": re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", re.DOTALL),
    "audio": re.compile(rb"RIFF....WAVE|fLaC|OggS|ID3", re.DOTALL),
}
_KIND = re.compile(r"(input_)?(image|audio|video)s?(_url|_path|_file|_\d+)?")  # of a column, or of a turn's part
_FILE_COLUMN = re.compile(r"file(_?name|_?path)?|path|img|picture|photo|wav")
_PLACES = ("bytes", "data", "base64", "path", "url")  # keys under which a file is held or named
_BASE64 = re.compile(r"(data:[^,]*;base64,|(?=[\w+/]{256}))(?P<data>[\w+/=\s]+)", re.ASCII)


@dataclass(frozen=True)
class Media:
    """An image or a recording. It is decoded each time that it is needed, since a job may use thousands."""

    kind: str  # image or audio
    content: Path | bytes | str  # a string is a URL, or a path in a data set that has no local folder
    where: str  # for error messages

    def read(self) -> bytes:
        if isinstance(self.content, str):
            raise InputError(
                f"{self.where} names {self.content:.80}, and lowbit fetches no {self.kind}. Download it, and give its "
                "path in a local table."
            )
        if isinstance(self.content, bytes):
            return self.content
        try:
            if self.content.stat().st_size > LARGEST_FILE or not self.content.is_file():
                raise ValueError(f"it is no file within the limit of {size(LARGEST_FILE)}")
            return self.content.read_bytes()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(f"{self.where}: cannot read {self.content}: {reason}. Check the path.") from None

    def decoded(self, sampling_rate: int) -> Any:
        """An upright RGB image, or mono samples at that rate."""
        file = io.BytesIO(self.read())
        try:
            return _image(file) if self.kind == "image" else _audio(file, sampling_rate)
        except ImportError:
            raise InputError("Audio needs one of lowbit's extras. Run: pip install 'lowbit[audio]'") from None
        except Exception as error:  # each decoder has its own errors
            reason = re.sub(r" ?<_io\.BytesIO[^>]*>", "", first_line(error))
            formats = ", ".join(_SUFFIXES[self.kind])
            raise InputError(f"{self.where} has no {self.kind} that can be read ({reason}). Use {formats}.") from None


def _image(file: io.BytesIO) -> Any:
    from PIL import Image
    from transformers.image_utils import load_image

    return load_image(Image.open(file))


def _audio(file: io.BytesIO, sampling_rate: int) -> Any:
    import soundfile
    import soxr

    channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
    if not len(channels):
        raise ValueError("it is empty")
    return soxr.resample(channels.mean(1), rate, sampling_rate)


def kind_of_file(name: str) -> str | None:
    return next((kind for kind in _SUFFIXES if PurePath(name).suffix.lower() in _SUFFIXES[kind]), None)


def kind_named(name: object) -> str | None:
    """The kind that the name of a column, or the type of a turn's part, stands for. It may be video."""
    found = _KIND.fullmatch(str(name))
    return found[2] if found else None


def media_in(name: str, value: Any, folder: Path | None, where: str) -> list[Media]:
    """What a column holds of images or audio: files, their bytes, or lists of either. Paths start from `folder`."""
    if isinstance(value, list):
        return [media for item in value if not isinstance(item, list) for media in media_in(name, item, folder, where)]
    kind = kind_named(name)
    if isinstance(value, dict):
        value = next((value[key] for key in _PLACES if value.get(key)), value if kind and any(value.values()) else None)
    if isinstance(value, bytes):
        kind = kind or next((kind for kind, signature in _SIGNATURES.items() if signature.match(value)), None)
    elif isinstance(value, str) and _FILE_COLUMN.fullmatch(name):
        kind = kind_of_file(value)
    if not kind or not value or isinstance(value, int | float):
        return []
    if kind not in _SUFFIXES or not isinstance(value, str | bytes):
        raise InputError(
            f"{where} has {kind} in '{name}', and lowbit takes only files of images and audio. Remove it, or choose "
            "the text alone with --column."
        )
    if isinstance(value, str) and (encoded := _BASE64.fullmatch(value)):
        with contextlib.suppress(ValueError):
            value = base64.b64decode(encoded["data"])
    elif isinstance(value, str) and folder and not re.match(r"(?!file:)\w+://", value):
        value = folder / value.removeprefix("file://")
    return [Media(kind, value, where)]


def media_of_part(part: Mapping[str, Any], folder: Path | None, where: str) -> Sequence[Media | str]:
    """What a part of a turn holds. For a placeholder, such as `{"type": "image"}`, that is its kind."""
    named = [key for key in part if kind_named(key) and part[key]]
    if not (kind := kind_named(part.get("type", named[0] if named else None))):
        return []
    held = next((part[key] for key in (*named, *_PLACES) if part.get(key)), None)
    return media_in(kind, held, folder, where) or ([kind] if kind in _SUFFIXES else [])
