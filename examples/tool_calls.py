"""Requests that call for a tool, and a score for a model's answers to them. It uses only transformers.

python examples/tool_calls.py write FOLDER            train.jsonl, val.jsonl, and the held-out files below
python examples/tool_calls.py score FOLDER EXPORT     the share of calls with the right name and arguments

new_wording.jsonl asks for the training's tools in words, and with names, that it never had.
new_tools.jsonl asks for tools that it never had.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

VALUES: dict[str, list] = {  # a quarter of each list is held out
    "city": [
        "Oslo",
        "Lima",
        "Cairo",
        "Perth",
        "Kyoto",
        "Quito",
        "Dakar",
        "Porto",
        "Hanoi",
        "Turin",
        "Accra",
        "Sofia",
        "Nantes",
        "Osaka",
        "Tunis",
        "Denver",
    ],
    "language": [
        "French",
        "German",
        "Polish",
        "Hindi",
        "Korean",
        "Dutch",
        "Greek",
        "Swedish",
        "Turkish",
        "Thai",
        "Czech",
        "Finnish",
    ],
    "word": [
        "river",
        "window",
        "garden",
        "pencil",
        "thunder",
        "bridge",
        "candle",
        "forest",
        "ladder",
        "mirror",
        "pocket",
        "winter",
    ],
    "item": [
        "milk",
        "rice",
        "soap",
        "lemons",
        "coffee",
        "butter",
        "onions",
        "batteries",
        "honey",
        "flour",
        "tomatoes",
        "yoghurt",
    ],
    "room": ["kitchen", "bedroom", "hall", "office", "garage", "cellar", "bathroom", "attic"],
    "minutes": list(range(2, 90)),
    "count": list(range(2, 14)),
    "percent": list(range(5, 100, 5)),
}
# For each tool, what it does and some ways to ask for it. The last way is held out.
TOOLS = {
    "get_weather": [
        "Current weather",
        "What's the weather in {city}?",
        "Is it raining in {city}?",
        "{city} forecast, please.",
        "Do I need a coat in {city} today?",
    ],
    "get_time": [
        "Local time",
        "What time is it in {city}?",
        "Tell me the time in {city}.",
        "Current time, {city}.",
        "How late is it now over in {city}?",
    ],
    "set_timer": [
        "Start a timer",
        "Set a timer for {minutes} minutes.",
        "Time {minutes} minutes for me.",
        "{minutes} minute timer.",
        "Ring when {minutes} minutes have passed.",
    ],
    "translate": [
        "Translate a word",
        "Translate {word} into {language}.",
        "What is {word} in {language}?",
        "I need the {language} for {word}.",
        "How would a speaker of {language} say {word}?",
    ],
    "define": [
        "Look up a word",
        "Define {word}.",
        "What does {word} mean?",
        "Look up {word} in the dictionary.",
        "Explain the meaning of the term {word}.",
    ],
    "add_to_list": [
        "Add to the shopping list",
        "Add {item} to my list.",
        "We are out of {item}.",
        "Put {item} on the shopping list.",
        "Remember to buy {item}.",
    ],
    "dim_lights": [
        "Dim a room's lights",
        "Dim the {room} to {percent} percent.",
        "Set the {room} lights to {percent}%.",
        "{percent}% light in the {room}.",
        "Make the lamps in the {room} {percent}% bright.",
    ],
    "book_table": [
        "Book a restaurant",
        "Book a table for {count} in {city}.",
        "Dinner in {city} for {count} people.",
        "Reserve {count} seats at a restaurant in {city}.",
        "There are {count} of us, and we want to eat out in {city}.",
    ],
}
NEW_TOOLS = {
    "find_hotel": ["Find a hotel", "Find me a hotel in {city}.", "Where can I stay in {city}?"],
    "clean_room": ["Send the vacuum cleaner", "Vacuum the {room}.", "The {room} needs cleaning."],
    "order": ["Order goods", "Order {count} packs of {item}.", "Have {item} delivered, {count} packs."],
    "find_rhyme": ["Find a rhyme", "What rhymes with {word}?", "Give me a rhyme for {word}."],
}
HELD_OUT = ("new_wording", "new_tools")


def parameters(name: str) -> list[str]:
    return re.findall(r"{(\w+)}", (TOOLS | NEW_TOOLS)[name][1])


def schema(name: str) -> dict:
    types = {key: {"type": "integer" if isinstance(VALUES[key][0], int) else "string"} for key in parameters(name)}
    about = {"name": name, "description": (TOOLS | NEW_TOOLS)[name][0]}
    return {"type": "function", "function": about | {"parameters": {"type": "object", "properties": types}}}


def make_row(rng: random.Random, part: str) -> dict:
    """One request, with the tool that it needs and two others."""
    tools, is_held_out = NEW_TOOLS if part == "new_tools" else TOOLS, part in HELD_OUT
    offered = rng.sample(sorted(tools), 3)
    name = rng.choice(offered)
    ways = tools[name][1:]
    if part != "new_tools":
        ways = ways[-1:] if is_held_out else ways[:-1]
    arguments = {}
    for key in parameters(name):
        arguments[key] = rng.choice([value for at, value in enumerate(VALUES[key]) if (at % 4 == 3) == is_held_out])
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    request = {"role": "user", "content": rng.choice(ways).format(**arguments)}
    return {"messages": [request, {"role": "assistant", "tool_calls": [call]}], "tools": list(map(schema, offered))}


def write(folder: Path) -> None:
    rng = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in {"train": 240, "val": 8, "new_wording": 50, "new_tools": 50}.items():
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(make_row(rng, part)) + "\n" for _ in range(count)))


def read_call(answer: str) -> Any:
    """The first JSON object, with or without its tags, so that an untuned model has its chance."""
    try:
        return json.JSONDecoder().raw_decode(answer[answer.index("{") :])[0]
    except ValueError:
        return None


def score(folder: Path, export: str) -> None:
    from transformers import pipeline

    generate = pipeline("text-generation", export, max_new_tokens=48, do_sample=False, return_full_text=False)
    for part in HELD_OUT:
        right = []
        for row in map(json.loads, (folder / f"{part}.jsonl").read_text().splitlines()):
            request, answer = row["messages"]
            written = generate([request], tools=row["tools"])[0]["generated_text"]
            right.append(read_call(written) == answer["tool_calls"][0]["function"])
        print(f"{part}: {sum(right)} of {len(right)} right")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["write", folder]:
            write(Path(folder))
        case ["score", folder, export]:
            score(Path(folder), export)
        case _:
            sys.exit(__doc__)
