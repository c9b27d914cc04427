"""Prints, as JSON, what transformers makes of some conversations with each template in a folder."""

import json
import sys
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

Json = dict[str, Any]


def function(name: str, description: str, properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(number: int, name: str, arguments: Json | str) -> Json:
    return {"id": f"call0000{number}", "type": "function", "function": {"name": name, "arguments": arguments}}


def result(number: int, name: str, content: str) -> Json:
    return {"role": "tool", "tool_call_id": f"call0000{number}", "name": name, "content": content}


def say(role: str, content: str | list[Json], **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


TOOLS = [
    function(
        "melt",
        'Heats a <metal> & says when it\'s "liquid", in °C.',
        {
            "metal": {"type": "string", "description": "Its name", "enum": ["tin", "it's iron"]},
            "kilos": {"type": "number", "description": "How much", "default": 1.0},
            "fluxes": {"type": "array", "description": "Additions", "items": {"type": "string"}},
            "mould": {"type": "object", "description": "Where", "properties": {"wet": {"type": "boolean"}}},
            "note": {"type": ["string", "null"], "description": "Anything\nelse", "default": None},
        },
    ),
    function("clock", "Tells the time.", {}),
]
ARGUMENTS = {
    "metal": "it's é\n",
    "kilos": 2.0,
    "fluxes": ["a", "b'c"],
    "mould": {"wet": False, "n": 1e-7},
    "note": None,
}
SYSTEM, QUESTION = say("system", " Be brief.\n"), say("user", 'Melt "tin" <now> & é🔥\n')
ANSWER, THANKS = say("assistant", " It is done. "), say("user", "Thanks")
ONE_CALL, RESULT = [call(1, "melt", ARGUMENTS)], result(1, "melt", '{"celsius": 232}')
TWO_CALLS = say("assistant", "Wait.", tool_calls=[*ONE_CALL, call(2, "clock", {})])
THOUGHT = say("assistant", "", reasoning_content="It needs heat.", tool_calls=ONE_CALL)

CONVERSATIONS: dict[str, Json] = {
    "question": {"messages": [QUESTION]},
    "turns": {"messages": [QUESTION, ANSWER, THANKS]},
    "system": {"messages": [SYSTEM, QUESTION, ANSWER, THANKS]},
    "ends with an answer": {"messages": [QUESTION, ANSWER]},
    "thinking on": {"messages": [SYSTEM, QUESTION], "enable_thinking": True},
    "thinking off": {"messages": [QUESTION], "enable_thinking": False},
    "thoughts in the text": {"messages": [QUESTION, say("assistant", "<think>\nHm.\n</think>\n\nYes."), THANKS]},
    "parts": {"messages": [say("user", [{"type": "text", "text": "One "}, {"type": "text", "text": "two"}])]},
    "tools": {"messages": [SYSTEM, QUESTION], "tools": TOOLS},
    "a call": {"messages": [QUESTION, THOUGHT, RESULT], "tools": TOOLS},
    "two calls": {
        "messages": [QUESTION, TWO_CALLS, RESULT, result(2, "clock", "noon"), ANSWER, THANKS],
        "tools": TOOLS,
    },
    "a call as OpenAI gives it": {
        "messages": [QUESTION, {"role": "assistant", "tool_calls": [call(1, "melt", '{"metal": "tin"}')]}, RESULT],
        "tools": TOOLS,
    },
}


def render(template: str, messages: list[Json], **options: Any) -> str | None:
    try:
        texts, _ = render_jinja_template(
            [messages], chat_template=template, add_generation_prompt=True, bos_token="<s>", eos_token="</s>", **options
        )
    except Exception:  # Templates refuse a conversation by any kind of error.
        return None
    return texts[0]


def main() -> None:
    renderings = []
    for path in sorted(Path(sys.argv[1]).glob("*.jinja")):
        template = path.read_text()
        for name, conversation in CONVERSATIONS.items():
            text = render(template, **conversation)
            if text is None or (name == "parts" and ("One" not in text or "'type'" in text or '"type"' in text)):
                continue
            if "tools" in conversation and "&#34;" in text:  # Adding a string to `x | safe` escapes it as HTML.
                continue
            # castiron refuses an option that the template would ignore.
            is_idle = text == render(template, conversation["messages"])
            options = {"messages": conversation["messages"]} if is_idle else conversation
            renderings.append({"template": str(path), "conversation": name, "text": text, **options})
    json.dump(renderings, sys.stdout)


if __name__ == "__main__":
    main()
