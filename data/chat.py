"""Conversations as tokens. Each answer is trained after the very prompt that the model gets when it writes one.

So a conversation is one example only while each prompt begins with the prompt and the answer before it. Where the
template rewrites earlier turns, as by leaving out their reasoning, a new example begins.
"""

import itertools
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from data.batch import Example
from data.messages import Message, Messages, without_end
from data.readers import BadRow
from data.template import ANSWER, ARGUMENT, ASKED, CALLED, INLINE_THOUGHT, PLAIN_TEMPLATE, QUESTION, SAID, Template
from data.tokenizer import IMAGE, Tokenizer
from utils import UserError

# Noncharacters, which Unicode reserves for use inside a program. SPLIT keeps the name of a special token from becoming
# that token. HIDE is taken out after rendering: it marks a place, or hides a tag from the template.
SPLIT, HIDE = "\ufdd0", "\ufdd1"
THINK_TAGS = ("<think>", "</think>")
LONG = 16  # messages, beyond which a turn is rendered among its neighbours alone
Options = dict  # the template's arguments, such as `tools`


class Turn(NamedTuple):
    """The text up to an answer, what the model is to write with its stop token, and what the template adds to that."""

    prompt: str
    answer: str
    after: str
    weight: float


class Chat:
    """Turns conversations into tokens, by a tokenizer's chat template."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.template = tokenizer, Template(tokenizer)
        last, earlier = (self.template.render(talk, {}) for talk in ([ASKED, SAID], [ASKED, SAID, ASKED]))
        written = [name for name in tokenizer.added if name != IMAGE and (name in earlier or name in last)]
        self.ids_of = tokenizer.specials | {name: tokenizer.added[name] for name in written}
        self.marker = re.compile("|".join(map(re.escape, sorted(self.ids_of, key=len, reverse=True))))
        self.starts = tuple({name[:cut] for name in self.ids_of for cut in range(1, len(name))})
        self.ends = tuple({name[cut:] for name in self.ids_of for cut in range(1, len(name))})
        last, earlier = last.partition(ANSWER)[2], earlier.partition(ANSWER)[2].partition(QUESTION)[0]
        found = self.marker.findall(last) or self.marker.findall(earlier)  # some end a turn only by starting the next
        if not found and (unknown := re.findall(r"<[^<>\s]+>", last + earlier)):
            names = ",".join(dict.fromkeys(unknown))
            raise UserError(f"the chat template ends an answer with no token of this tokenizer; set add_tokens={names}")
        if not found:
            raise UserError("the chat template must write each answer and then an end token such as eos_token; fix it")
        self.stop = tokenizer.end_token if tokenizer.end_token in os.path.commonprefix([last, earlier]) else found[0]
        self.stop_after_call = self.find_stop_after_call(ends_turns=self.stop in last)
        self.stop_ids = sorted({*tokenizer.end_ids, self.ids_of[self.stop], self.ids_of[self.stop_after_call]})
        self.before_answer = self.template.render([ASKED], {}, prompt=True).partition(QUESTION)[2].strip()

    def find_stop_after_call(self, ends_turns: bool) -> str:
        with suppress(BadRow):
            last = self.template.render([ASKED, CALLED], {}).partition(ARGUMENT)[2]
            if self.stop in last or not last:
                return self.stop
            result = {"role": "tool", "content": "Tzx", "tool_call_id": "zx0000001"}
            if ends_turns:
                return (self.marker.findall(last) or [self.stop])[-1]
            following = self.template.render([ASKED, CALLED, result], {}).partition(ARGUMENT)[2].removeprefix(last)
            return (self.marker.findall(following) or [self.stop])[0]
        return self.stop

    # ---- users' text stays text

    def escaped(self, value: Any, keep: tuple[str, ...] = ()) -> Any:
        """With a SPLIT in each name of a special token, but for those in `keep`."""
        if isinstance(value, dict):
            return {self.escaped(key): self.escaped(inner, keep) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.escaped(item, keep) for item in value]
        if not isinstance(value, str):
            return value
        text = re.sub(f"[{SPLIT}-{HIDE}]", "", value)
        return self.marker.sub(lambda name: name[0] if name[0] in keep else name[0][0] + SPLIT + name[0][1:], text)

    def guarded(self, message: Message) -> Message:
        """Also at the content's edges, where what stands next to it could complete a name."""
        message = self.escaped(message, THINK_TAGS if message["role"] == "assistant" else ())
        core = message["content"].strip()
        before = SPLIT if core.startswith(self.ends) else ""
        after = SPLIT if core.endswith(self.starts) else ""
        message["content"] = message["content"].replace(core, before + core + after, 1)
        return message

    def prepared(self, message: Message) -> Message:
        """Guarded, but for what a template wrote: an answer's end token goes, and a prompt may stay as it is."""
        content = message["content"]
        opens_with_token = self.marker.match(content)
        if message["role"] == "assistant":
            message = message | {"content": without_end(content, self.stop)}
        elif self.template.source.endswith(PLAIN_TEMPLATE) and (opens_with_token or "as_written" in message):
            start = self.tokenizer.decode(self.tokenizer.start_ids)  # which that template writes too
            return message | {"content": message.get("as_written", content).removeprefix(start)}
        elif opens_with_token and self.before_answer and self.before_answer in content:
            raise BadRow("its prompt is templated already (chat_template=none trains on it as it is written)")
        return self.guarded(message)

    def render(self, messages: Messages, options: Options, prompt: bool = False) -> str:
        text = self.template.render(messages, options, prompt)
        return text.replace("\\ufdd0", SPLIT).replace("\\ufdd1", HIDE)  # as `tojson` may have written them

    def ids(self, text: str, goes_on: bool = False) -> np.ndarray:
        """A SPLIT cuts the text only where it stands inside a name, so that other text has the tokenizer's own ids."""
        pieces = text.replace(HIDE, "").split(SPLIT)
        whole, cuts = "".join(pieces), set(itertools.accumulate(map(len, pieces[:-1])))
        inside = {at for name in self.marker.finditer(whole) for at in range(*name.span())[1:]} if cuts else set()
        edges = [0, *sorted(cuts & inside), len(whole)]
        parts = []
        for start, end in itertools.pairwise(edges):
            encode = self.tokenizer.encode_rest if goes_on or start else self.tokenizer.encode
            parts.append(encode(whole[start:end], specials=True))
        return np.concatenate(parts).astype(np.int32)

    # ---- one turn

    def turn(self, messages: Messages, options: Options) -> Turn:
        """The last of these messages, which are guarded."""
        *before, message = messages
        prompt = self.render(before, options, prompt=True) if before else ""
        said = message
        if not self.template.reasoning_key:  # such a template may cut reasoning out even of the last answer
            content = self.template.adapted(message)["content"]
            if prompt.rstrip().endswith("<think>") and "</think>" not in content:
                content = f"<think>\n\n</think>\n\n{content}"
            said = message | {"content": content.replace("</think>", f"</{HIDE}think>"), "reasoning_content": None}
        whole = self.render([*before, said], options).replace(HIDE, "")
        if not before:  # the answer opens the conversation, and still does not write its own header
            header = self.render([ASKED], options, prompt=True).removeprefix(self.render([ASKED], options))
            prompt = whole[: whole.index(header) + len(header)] if header in whole else ""
        rest = whole[len(prompt) :] if whole.startswith(prompt) else self.realigned(before, said, options)
        stop = self.stop_after_call if "tool_calls" in message else self.stop
        answer, found, after = rest.partition(stop) if stop in rest else rest.partition(self.stop)
        if found and not all(word in answer for word in words_of(message)):
            answer, found, after = rest.rpartition(found)  # the template ends each part of the turn with it
        return Turn(prompt, answer + (found or stop), after, message.get("weight", 1))

    def realigned(self, before: Messages, said: Message, options: Options) -> str:
        """The answer's text, where the template writes what comes before it otherwise once it is there."""
        marked = [*before[:-1], before[-1] | {"content": before[-1]["content"] + HIDE}]
        opening = self.render(marked, options, prompt=True).partition(HIDE)[2]
        rest = self.render([*marked, said], options).partition(HIDE)[2].replace(HIDE, "")
        shared = os.path.commonprefix([opening, rest])
        if shared != opening and shared.rfind("<") > shared.rfind(">"):  # not in the middle of a tag
            shared = shared[: shared.rfind("<")]
        extra, rest = opening[len(shared) :].strip(), rest[len(shared) :]
        if opening.rstrip().endswith("<think>"):
            rest = rest.removeprefix("<think>")
            return rest if "</think>" in rest else f"\n</think>\n\n{rest}"
        if extra and reasoning_of(said):
            raise BadRow("it has reasoning, for which the template's prompt leaves no room; set enable_thinking=true")
        return rest

    def prompt(self, messages: Messages, options: Options | None = None) -> list[int]:
        """The tokens after which the assistant speaks, or goes on with the answer that the last message has begun."""
        messages, options = list(map(self.prepared, messages)), self.escaped(options or {})
        begun = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else ""
        text = self.render(messages, options, prompt=True)
        require_shown(messages, options, text)
        opens_reasoning = text.rstrip().endswith("<think>")
        if begun and opens_reasoning:
            text += begun.removeprefix("<think>").lstrip()
        elif begun.startswith("<think>"):
            text += begun
        elif begun:
            text += self.turn([*messages, SAID], options).answer.partition(ANSWER)[0] + begun
        return self.ids(text).tolist() or [self.tokenizer.end_id]

    # ---- a conversation

    def sequences(self, messages: Messages, options: Options, trained: list[int]) -> Iterator[list[Turn]]:
        """Runs of turns that make one text. Within one, a turn's prompt is only what it adds."""
        turns: list[Turn] = []
        text = ""
        for index in trained:
            turn = self.turn(messages[: index + 1], options)
            require_shown(messages[:index], options, turn.prompt)
            require_trained(messages[index], turn.answer)
            if not turn.prompt.startswith(text):
                yield turns
                turns, text = [], ""
            turns.append(Turn(turn.prompt[len(text) :], *turn[1:]))
            text = turn.prompt + turn.answer
        yield turns

    def by_neighbours(self, messages: Messages, options: Options, trained: list[int]) -> list[list[Turn]]:
        """The one run of a long conversation in linear time, or none if the template does not write it as one."""
        head = list(itertools.takewhile(lambda message: message["role"] in ("system", "developer"), messages))
        [turns] = self.sequences(messages, options, trained[:1])
        for earlier, index in itertools.pairwise(trained):
            start = next((at for at in range(earlier, 0, -1) if messages[at]["role"] == "user"), len(head))
            near, left_out = head + messages[start : index + 1], start - len(head)
            *_, run = self.sequences(near, options, [earlier - left_out, index - left_out])
            turns.append(run[-1])
        [[last]] = self.sequences(messages, options, trained[-1:])
        return [turns] if "".join(turn.prompt + turn.answer for turn in turns) == last.prompt + last.answer else []

    def tokens(self, turns: list[Turn]) -> Example:
        """Each piece is encoded after the stop token before it, as some tokenizers treat a text's start apart."""
        ids, weights, lead = [], [], ""
        for turn in [*turns, Turn(turns[-1].after, "", "", 0)]:
            skip = len(self.ids(lead))
            prompt, whole = (self.ids(lead + text)[skip:] for text in (turn.prompt, turn.prompt + turn.answer))
            if not np.array_equal(whole[: len(prompt)], prompt):  # a token lies across the border, as none can later
                whole = np.concatenate((prompt, self.ids(turn.answer, goes_on=True)))
            ids.append(whole)
            weights.append(np.where(np.arange(len(whole)) < len(prompt), 0, turn.weight))
            lead = self.stop if turn.answer.endswith(self.stop) else self.stop_after_call
        example = Example(np.concatenate(ids), np.concatenate(weights).astype(np.float32))
        example.weights[:1] = 0
        return example

    def examples(
        self, messages: Messages, options: Options | None = None, last_only: bool = False
    ) -> Iterator[Example]:
        """With weight on what the assistant writes, or only on its last turn. Some answer must have weight."""
        trained = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        trained = [at for at in (trained[-1:] if last_only else trained) if messages[at].get("weight", 1)]
        messages, options = list(map(self.prepared, messages)), self.escaped(options or {})
        runs = len(messages) > LONG and self.by_neighbours(messages, options, trained)
        return map(self.tokens, runs or self.sequences(messages, options, trained))

    def last_answer(self, messages: Messages, options: Options | None = None) -> Example:
        """For pairs and scores, where a message's weight plays no part."""
        return next(self.examples([message | {"weight": 1} for message in messages], options, last_only=True))


def reasoning_of(message: Message) -> str:
    inline = INLINE_THOUGHT.match(message["content"].replace(HIDE, ""))
    return message.get("reasoning_content") or (inline[1].strip() if inline else "")


def longest_word(text: Any) -> list[str]:
    """A word that a template which writes `text` writes too, however it quotes or trims it."""
    start = str(text)[:200]
    return sorted(re.findall("[A-Za-z0-9]+", start) or re.findall(r"\w+", start), key=len)[-1:]


def words_of(message: Message) -> list[str]:
    """Of its content and its tool calls, but not of its reasoning."""
    names = [call["function"]["name"] for call in message.get("tool_calls", [])]
    content = re.sub(r"(?s).*</think>|</?(tool_\w+|think|image)>", "", message["content"])
    return [word for text in [content, *names] for word in longest_word(text)]


def require_shown(messages: Messages, options: Options, prompt: str) -> None:
    """Some templates drop, without a word, what they have no place for."""
    for message in messages:
        if message["role"] != "assistant":
            require_words(words_of(message), prompt, f"a {message['role']} message")
    for tool in options.get("tools", []):
        require_words(longest_word(tool["function"]["name"]), prompt, "its tools")
    for document in options.get("documents", []):
        texts = document.values() if isinstance(document, dict) else [document]
        require_words(longest_word(max(map(str, texts), key=len, default="")), prompt, "its documents")


def require_words(words: list[str], text: str, what: str, fix: str = "") -> None:
    if not all(word in text for word in words):
        raise BadRow(f"the chat template leaves out {what}; set {fix}chat_template=FILE to one that writes it")


def require_trained(message: Message, answer: str) -> None:
    require_words(longest_word(reasoning_of(message)), answer, "an answer's reasoning", "enable_thinking=true, or ")
    what = "a tool call, or the text beside it" if "tool_calls" in message else "an answer"
    require_words(words_of(message), answer, what)
