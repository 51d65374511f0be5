"""What `trainlet.load` gives: a trained model that writes text."""

from typing import Any

from data.chat import Chat
from data.messages import Messages, as_messages
from options import DeviceOptions, SamplingOptions
from sample import choose_chat, stream_text
from settings import validate
from utils import UserError, autocast


def as_text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list | tuple | range) else str(value).removeprefix("torch.")


class Writer:
    """A model and its tokenizer. It runs in float32 unless told otherwise, so that `model(ids)` needs no autocast."""

    def __init__(self, name: str, options: dict) -> None:
        texts = {key: as_text(value) for key, value in options.items() if value is not None}
        given = validate(DeviceOptions, {"dtype": "float32"} | texts | {"init_from": name})
        self.model, self.tokenizer, self.device, self.dtype = given.load()

    def write(self, prompt: str | Messages = "", **options: Any) -> str:
        given = validate(SamplingOptions, options)
        chats = choose_chat(self.model, self.tokenizer, given)
        match prompt:
            case str() if not chats:
                start, ids = prompt, self.tokenizer.prompt_ids(prompt)
            case str() | [dict(), *_]:
                start, ids = "", Chat(self.tokenizer).prompt(as_messages(prompt, "user"))
            case _:
                raise UserError("generate takes one text, or one list of messages; call it once for each prompt")
        with autocast(self.device, self.dtype):
            return start + "".join(stream_text(self.model, self.tokenizer, ids, given))
