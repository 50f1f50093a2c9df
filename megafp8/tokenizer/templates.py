"""Find a chat template's source, and compile it in jinja2's sandbox with all that transformers offers a template."""

import datetime
import json
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from megafp8.errors import UserError
from megafp8.tokenizer import carried
from megafp8.tokenizer.reading import decoded, read_file
from megafp8.tokenizer.tokenizers import Tokenizer

# For base models, whose tokenizers have none.
BUILT_IN = {
    "chatml": (
        "{% for turn in messages %}"
        "{{ '<|im_start|>' ~ turn['role'] ~ '\\n' ~ turn['content'] ~ '<|im_end|>\\n' }}"
        "{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt else '' }}"
    ),
    "plain": (
        "{{ bos_token if bos_token != eos_token else '' }}"
        "{% for turn in messages %}"
        "{{ turn['role'] | capitalize ~ ':\\n' ~ turn['content'] }}"
        "{{ eos_token if turn['role'] == 'assistant' else '\\n\\n' }}"
        "{% endfor %}"
        "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
    ),
    "identity": "{% for turn in messages %}{{ turn['content'] }}{% endfor %}",
}


def own_template(tokenizer: Tokenizer) -> str | None:
    return own_templates(tokenizer).get("default")


def own_templates(tokenizer: Tokenizer) -> dict[str, str]:
    """By name. As in transformers, those of the settings count only if no template has a file of its own."""
    files = tokenizer.files()
    found = carried.parsed(files, carried.NAMED_TEMPLATES)
    if carried.CHAT_TEMPLATE in files:
        found = {"default": files[carried.CHAT_TEMPLATE].decode()} | found
    return found or _in_settings(carried.parsed(files, "tokenizer_config.json"))


def named_template(name: str) -> str:
    """A built-in one, a Jinja file, or that of another tokenizer's tokenizer_config.json."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = Path(name).expanduser()
    try:
        source: str | None = decoded(read_file(path))
        if source and path.suffix.lower() == ".json":
            source = _in_settings(json.loads(source)).get("default")
    except OSError as error:
        raise UserError(
            f"Cannot read the chat template {name}: {error.strerror}. Name a file, or one of {', '.join(BUILT_IN)}."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"Cannot read the chat template {name} ({error}). Save it as Jinja text in UTF-8.") from None
    if not source:
        raise UserError(f"{name} holds no chat template. Name a Jinja file, or a JSON file with a chat_template.")
    return source


def _in_settings(settings: object) -> dict[str, str]:
    found = settings.get("chat_template") if isinstance(settings, dict) else None
    if isinstance(found, list):  # Several, by name.
        found = {each.get("name"): each.get("template") for each in found if isinstance(each, dict)}
    named = found if isinstance(found, dict) else {"default": found}
    return {name: source for name, source in named.items() if isinstance(source, str)}


def compiled(source: str, variables: dict[str, str], day: datetime.date | None = None) -> jinja2.Template:
    """A template that asks for the time gets the start of `day`, or else the present moment."""
    now = day or datetime.datetime.now()
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(variables, raise_exception=_refuse, strftime_now=now.strftime)
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja, at line {error.lineno}: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise UserError("The chat template is nested too deeply. Simplify it.") from None
    template.globals = dict(template.globals)  # Each rendering copies them, and a ChainMap is slow to copy.
    return template


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark answers with `{% generation %}`. We find answers without it, so it only holds its text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
