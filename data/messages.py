"""Messages and tools in OpenAI's, Anthropic's or ShareGPT's spelling, as the one form that chat templates read.

{"role": "assistant", "content": TEXT, "reasoning_content": TEXT, "weight": 0,
 "tool_calls": [{"type": "function", "id": ID, "function": {"name": NAME, "arguments": {...}}}]}
{"role": "tool", "content": TEXT, "tool_call_id": ID, "name": NAME}

A message that was read from templated text also has `as_written`: its part of that text, for a run with no template.
"""

import json
import math
import re
from typing import Any

from data.readers import BadRow, is_unreadable
from data.tokenizer import IMAGE

Message = dict
Messages = list[Message]

ROLES = {"human": "user", "inst": "user"} | dict.fromkeys(["gpt", "model", "bot", "/inst"], "assistant")
ROLES |= dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool")
REASONING = ("reasoning_content", "reasoning", "thinking")
MESSAGE_KEYS = {
    "role", "from", "content", "value", "name", "weight", "tool_calls", "function_call", "tool_call_id", *REASONING,
    "train", "training", "loss", "loss_weight", "as_written",
}  # fmt: skip
ARGUMENTS = ("arguments", "input", "parameters", "args")
USUAL_ENDS = r"<\|(im_end|endoftext|eot_id|end_of_text|end)\|>|<end_of_turn>|<eos>"
LEAD = r"\s?(?:<s>|<bos>|<\|begin_of_text\|>)?\s?"  # what may stand before a turn
TURN_HEADERS = (  # of the usual chat templates; the group is the role
    rf"{LEAD}<\|im_start\|>(\w+)(?:\n|<\|im_sep\|>|\Z)",  # ChatML
    rf"{LEAD}<\|start_header_id\|>(\w+)<\|end_header_id\|>\n*(?:Cutting Knowledge Date.*\n.*\n\n)?",  # Llama 3
    rf"{LEAD}<start_of_turn>(\w+)(?:\n|\Z)",  # Gemma
    rf"{LEAD}<\|(system|user|assistant)\|>(?! )\n?",  # Zephyr and Phi
    rf"{LEAD}\[(/INST|INST(?=[\s\S]*?\[/INST\]))\] ?",  # Llama 2 and Mistral
)


def from_json(value: Any, what: str) -> Any:
    """Tables often hold a list or an object as text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (json.JSONDecodeError, RecursionError):
        raise BadRow(f"{what} is text that is not JSON (write it with json.dumps)") from None


def as_list(value: Any) -> list:
    return value if isinstance(value, list) else [value]


def as_text(value: Any) -> str | None:
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    return value if isinstance(value, str) and not is_unreadable(value) else None


def without_end(text: str, own_end: str) -> str:
    """Without the names of end tokens at its end: those of the usual templates, and `own_end`."""
    return re.sub(rf"(({USUAL_ENDS}|{re.escape(own_end)})\s*)+\Z", "", text)


def read_templated(text: str) -> Messages:
    """The turns of a text that begins as one of the usual chat templates does. Other text has none."""
    for pattern in TURN_HEADERS:
        if re.match(pattern, text):
            break
    else:
        return []
    turns: Messages = []
    for header, body in zip(re.finditer(pattern, text), re.split(pattern, text)[2::2], strict=True):
        if turns and header[1] in ("assistant", "model", "/INST"):  # an answer's header is a part of its prompt
            turns[-1]["as_written"] += header[0]
        if body:
            turns.append({"role": header[1], "content": without_end(body, "</s>"), "as_written": header[0] + body})
    return turns


def function_in(given: Any, what: str) -> dict:
    """A tool and a call are each a function with a name, or hold one."""
    inner = (given.get("function") or given) if isinstance(given, dict) else None
    if not isinstance(inner, dict) or not isinstance(inner.get("name"), str):
        raise BadRow(f"{what} needs a name, and {ascii(given)[:60]} lacks one")
    return inner


def as_call(call: Any) -> dict:
    inner = function_in(call, "a tool call")
    given: Any = next((inner[key] for key in ARGUMENTS if inner.get(key)), {})
    if not inner.keys() & ARGUMENTS and (others := inner.keys() - {"name", "id", "type"}):
        raise BadRow(f"the call of {inner['name'][:40]} has {min(others)[:40]}, and no arguments; rename that")
    arguments = from_json(given, f"the arguments of {inner['name'][:40]}")
    if not isinstance(arguments, dict):
        raise BadRow(f"the arguments of {inner['name'][:40]} must be an object of names and values")
    own_id = {"id": call["id"]} if call.get("id") else {}
    return {"type": "function", **own_id, "function": {"name": inner["name"], "arguments": arguments}}


def as_tools(value: Any) -> list[dict]:
    tools = []
    for tool in as_list(from_json(value, "tools")):
        if function_in(tool, "a tool") is not tool:
            tools.append(tool)
        else:
            described = {key.replace("input_schema", "parameters"): tool[key] for key in tool if key != "type"}
            tools.append({"type": "function", "function": described})
    return tools


def read_parts(parts: list[dict]) -> tuple[Message, Messages]:
    """What a list of content parts says, and the tool results among them, which are messages of their own."""
    said: Message = {"content": "", "reasoning_content": "", "tool_calls": []}
    results = []
    for part in parts:
        kind = str(part.get("type") or "text")
        if kind in ("text", "input_text", "output_text", "thinking", "reasoning"):
            text = as_text(next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None))
            if text is None:
                raise BadRow(f"a part of type {kind} needs text, and {ascii(part)[:60]} has none")
            said["content" if kind.endswith("text") else "reasoning_content"] += text
        elif kind in ("image", "image_url", "input_image"):
            said["content"] += IMAGE
        elif kind in ("tool_use", "tool_call"):
            said["tool_calls"].append(as_call(from_json(part.get("value") or part, "a tool call")))
        elif kind == "tool_result":
            result = {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
            results += as_messages(result, "tool")
        else:
            raise BadRow(f"content of the type {kind[:40]!r} is not read; leave out the part or the row")
    return said, results


def as_flag(value: Any, name: str) -> bool:
    flag = {"true": True, "1": True, "false": False, "0": False}.get(str(value).lower().removesuffix(".0"))
    if flag is None:
        raise BadRow(f"{name} must be true or false, and not {ascii(value)[:40]}")
    return flag


def read_weight(given: dict) -> float:
    weight = given.get("loss_weight") if given.get("weight") is None else given["weight"]
    if weight is not None and (not isinstance(weight, int | float) or not 0 <= weight < math.inf):
        raise BadRow(f"a message's weight is a number from 0 up, and not {ascii(weight)[:40]}")
    if not all(as_flag(given[key], key) for key in ("train", "training", "loss") if given.get(key) is not None):
        return 0
    return 1 if weight is None else weight


def unread_keys(message: dict) -> list[str]:
    return [key for key, value in message.items() if key.lower() not in MESSAGE_KEYS and value is not None]


def read_message(given: dict) -> Messages:
    given = {key.lower(): value for key, value in given.items()}
    speaker, content = given.get("role") or given.get("from"), given.get("content")
    content = given.get("value") if content is None else content
    role = ROLES.get(speaker.lower(), speaker.lower()) if isinstance(speaker, str) else None
    calls = from_json(given.get("tool_calls") or given.get("function_call") or [], "tool_calls")
    if role in ("function_call", "tool_call"):
        role, calls, content = "assistant", from_json(content, "a function_call"), ""
    said: Message = {"content": content, "reasoning_content": "", "tool_calls": []}
    results: Messages = []
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        is_data = role == "tool" and not all("type" in part for part in content)
        said, results = (said, []) if is_data else read_parts(content)
    if role == "tool" and isinstance(said["content"], dict | list):
        said["content"] = json.dumps(content, ensure_ascii=False)
    said["tool_calls"] += map(as_call, as_list(calls))
    thought = next((given[key] for key in REASONING if given.get(key)), said["reasoning_content"])
    if isinstance(thought, str) and said["reasoning_content"] not in thought:  # it has a field and a part
        thought += "\n\n" + said["reasoning_content"]
    text = as_text("" if said["content"] is None and (said["tool_calls"] or thought) else said["content"])
    if role is None or text is None or as_text(thought) is None:
        raise BadRow(f"a message needs a role and text content, and {ascii(given)[:60]} lacks one; put text in quotes")
    if role not in ("system", "user", "assistant", "tool", "developer"):
        raise BadRow(f"the role {role!r} is none of system, user, assistant and tool")
    if role != "assistant" and (thought or said["tool_calls"]):
        raise BadRow(f"only the assistant reasons and calls tools, and here the {role} does")
    extras = {"reasoning_content": thought, "tool_calls": said["tool_calls"]}
    extras |= {key: given.get(key) for key in ("name", "tool_call_id", "as_written")}
    message = {"role": role, "content": text} | {key: value for key, value in extras.items() if value}
    if (weight := read_weight(given)) != 1:
        message["weight"] = weight
    return results + ([message] if text or not results else [])


def as_messages(value: Any, role: str) -> Messages:
    """A message or a list of them. A text is a message in this `role`."""
    given = (item if isinstance(item, dict) else {"role": role, "content": item} for item in as_list(value))
    return [message for item in given for message in read_message(item)]
