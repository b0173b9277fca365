"""The Modelfile, from which Ollama imports a GGUF.

Ollama's templates are Go's, and Ollama 0.24 does not run the Jinja template in the file. So that one is given sample
chats, and the text that it puts between the messages becomes a Go template.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

# Stand-ins for what varies. Jinja's filters, such as trim, leave them alone.
_SYSTEM, _DATE, _MESSAGE = "\ue000", "\ue001", "\ue002"
_ACTIONS = {_SYSTEM: "{{ $.System }}", _DATE: "{{ currentDate }}"}
_PARAMETERS = {  # by the keys under general.sampling
    **{"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"},
    **{"penalty_repeat": "repeat_penalty", "penalty_last_n": "repeat_last_n"},
}


class Delimiters(NamedTuple):
    """The text around a chat's messages. Some templates treat the last question apart from the others."""

    before_only: str  # a question that is both the first and the last
    before_first: str
    before_answer: str
    before_next: str
    before_last: str
    after_last: str

    def with_openings(self, change: Callable[[str], str]) -> "Delimiters":
        return self._replace(before_only=change(self.before_only), before_first=change(self.before_first))


@dataclass(frozen=True)
class ChatFormat:
    """What a chat template does with questions and answers that take turns."""

    plain: Delimiters
    with_system: Delimiters

    def begins_with(self, text: str) -> bool:
        return self.plain.before_only.startswith(text)

    def without_prefix(self, text: str) -> "ChatFormat":
        def cut(opening: str) -> str:
            return opening.removeprefix(text)

        return ChatFormat(self.plain.with_openings(cut), self.with_system.with_openings(cut))

    def in_go(self) -> str:
        pairs = zip(self.with_system, self.plain, strict=True)
        delimiters = Delimiters(*(_either("$.System", _quoted(given), _quoted(plain)) for given, plain in pairs))
        lines = [
            '{{ $previous := "" }}',
            "{{- range $i, $message := .Messages }}",
            "{{- $last := eq (len (slice $.Messages $i)) 1 }}",
            '{{- if ne .Role "system" }}',
            "{{- if not $previous }}" + _either("$last", delimiters.before_only, delimiters.before_first),
            '{{- else if eq .Role "assistant" }}' + delimiters.before_answer,
            "{{- else }}" + _either("$last", delimiters.before_last, delimiters.before_next),
            "{{- end }}{{ .Content }}{{ $previous = .Role }}",
            "{{- end }}",
            "{{- end }}",
            '{{- if ne $previous "assistant" }}' + delimiters.after_last + "{{ end }}",
        ]
        return "\n".join(lines)


def chat_format(tokenizer: Any, template: str) -> ChatFormat | None:
    """None if the Jinja template fails, or follows no fixed pattern."""
    undated = "{% macro strftime_now(format) %}" + _DATE + "{% endmacro %}" + template
    render = partial(tokenizer.apply_chat_template, chat_template=undated, tokenize=False, add_generation_prompt=True)
    for content in (str, lambda text: [{"type": "text", "text": text}]):  # some templates read only lists of parts
        if plain := _probe(render, content, []):
            with_system = _probe(render, content, [{"role": "system", "content": content(_SYSTEM)}])
            # Where the template takes no system message, it goes before the first question.
            folded = plain.with_openings(lambda opening: f"{opening}{_SYSTEM}\n\n")
            return ChatFormat(plain, with_system or folded)
    return None


def _probe(
    render: Callable[..., str], content: Callable[[str], Any], system: list[dict[str, Any]]
) -> Delimiters | None:
    def around(turns: int) -> list[str]:
        chat = [{"role": ("user", "assistant")[i % 2], "content": content(_MESSAGE)} for i in range(turns)]
        return render([*system, *chat]).split(_MESSAGE)

    try:
        (only, end), (first, answer, last, _), longest = around(1), around(3), around(7)
    except Exception:  # a template may raise anything
        return None
    delimiters = Delimiters(only, first, answer, longest[2] if longest[2:] else "", last, end)
    return delimiters if longest == [first, *[answer, delimiters.before_next] * 2, answer, last, end] else None


def _either(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else "{{ if " + condition + " }}" + then + "{{ else }}" + otherwise + "{{ end }}"


def _quoted(text: str) -> str:
    """Go actions that print a delimiter. Its text is in string constants, so that it cannot end the template."""

    def constant(part: str) -> str:
        escaped = (c if c.isprintable() else f"\\U{ord(c):08x}" for c in json.dumps(part, ensure_ascii=False))
        return "{{ " + "".join(escaped) + " }}"

    return "".join(_ACTIONS.get(part) or constant(part) for part in re.split(f"([{_SYSTEM}{_DATE}])", text) if part)


def modelfile(file: str, chat: ChatFormat | None, ends: Sequence[str], sampling: Mapping[str, Any]) -> bytes:
    lines = [f"FROM ./{file}", *([f'TEMPLATE """{chat.in_go()}"""'] if chat else [])]
    lines += [f'PARAMETER stop "{token}"' for token in ends if token.isprintable() and '"' not in token]
    lines += [f"PARAMETER {name} {sampling[key]}" for key, name in _PARAMETERS.items() if key in sampling]
    return "".join(f"{line}\n" for line in lines).encode()
