"""Renders a chat template in Jinja's sandbox, with the filters and globals that transformers provides.

`chat_template.TemplateRenderer` runs this file as a script, so it imports nothing from csaport. For each line of JSON
on standard input, it writes a line with {"texts": [...]} or {"error": "..."} to standard output.
"""

import functools
import json
import sys
from datetime import datetime
from typing import Any, NoReturn


@functools.cache
def compile_template(source: str) -> Any:
    from jinja2 import TemplateError, ext, nodes, parser, sandbox

    class GenerationTag(ext.Extension):
        """{% generation %} marks the assistant's tokens for training, and renders its body unchanged."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            next(parser.stream)
            return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))

    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    return environment.from_string(source)


def render_conversations(request: dict[str, Any]) -> list[str]:
    sys.path[:] = request["import_path"]
    template, texts = compile_template(request["template"]), []
    for messages in request["conversations"]:
        texts.append(text := template.render(request["variables"], messages=messages))
        if len(text) > request["limit"]:
            raise ValueError(f"its output has {len(text)} characters, and the limit is {request['limit']}")
    return texts


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            response: dict[str, Any] = {"texts": render_conversations(json.loads(line))}
        except Exception as error:  # a template can raise any exception
            response = {"error": f"{type(error).__name__}: {str(error)[:300]}"}
        print(json.dumps(response), flush=True)
