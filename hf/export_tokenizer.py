"""Any of our tokenizers as a transformers one that gives the same ids."""

import base64
import json
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel, Sequence, Split
from transformers.convert_slow_tokenizer import bytes_to_unicode

from data.hub import read_config
from data.tokenizer import GPT2_SIZE, Tokenizer
from trainer_config import Architecture
from utils import warn

# Processors give a message's content as a list of parts, and our templates take text.
JOIN_PARTS = (
    "{% set all = namespace(messages=[]) %}{% for m in messages %}{% set text %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endset %}"
    "{% set all.messages = all.messages + [{'role': m.role, 'content': text}] %}{% endfor %}"
    "{% set messages = all.messages %}"
)


def byte_pair_core(base: Any, pattern: str | None) -> Any:
    """tiktoken keeps only each token's rank. Its merges are the ways of cutting a token into two other tokens."""
    names = letters = bytes_to_unicode()  # by id, with a letter for each byte
    if pattern:
        names = {rank: token.decode("latin-1").translate(letters) for token, rank in base.ranks.items()}
    known = set(names.values())
    cuts = ((name[:at], name[at:]) for _, name in sorted(names.items()) for at in range(1, len(name)))
    merges = list(filter(known.issuperset, cuts))
    names = names | {id: name for name, id in base.specials.items()}
    vocabulary = {names.get(id, f"<|unused {id}|>"): id for id in range(base.size)}
    core = tokenizers.Tokenizer(BPE(vocabulary, merges, ignore_merges=True))
    core.decoder, core.pre_tokenizer = tokenizers.decoders.ByteLevel(), ByteLevel(add_prefix_space=False)
    if pattern and base.size != GPT2_SIZE:  # ByteLevel has GPT-2's pattern built in
        # Oniguruma reads `{1,3}+` as a repetition, and `$` as the end of any line.
        split = Split(tokenizers.Regex(pattern.replace("{1,3}+", "{1,3}").replace("$", r"\z")), "isolated")
        core.pre_tokenizer = Sequence([split, ByteLevel(add_prefix_space=False, use_regex=False)])
    return core


def convert_tokenizer(tokenizer: Tokenizer, arch: Architecture) -> Any:
    spec = tokenizer.spec
    if spec["kind"] == "huggingface":
        core = tokenizers.Tokenizer.from_str(json.dumps(spec["tokenizer"]))
    elif spec["kind"] == "char":
        vocabulary = {char: id for id, char in enumerate(spec["alphabet"])}
        # The unknown token is not in the vocabulary, so a strange character raises, as with us.
        core = tokenizers.Tokenizer(BPE(vocabulary, [], unk_token="<unknown character>"))
        core.decoder = tokenizers.decoders.Fuse()
    else:
        core = byte_pair_core(tokenizer.base, spec.get("pattern"))
    if spec["kind"] != "huggingface":  # which has its own
        core.add_special_tokens(list(tokenizer.specials))
    core.add_tokens([tokenizers.AddedToken(name, normalized=False) for name in tokenizer.added])
    # A classifier reads the last token that is not padding, so its padding must not be the end token.
    pad = "<|padding|>" if arch.reward_head else tokenizer.end_token
    template = JOIN_PARTS + spec["chat_template"] if arch.vision else spec.get("chat_template")
    begin = spec.get("begin")
    if begin is None and "bos_token" not in (template or ""):  # in training, the template wrote nothing for it
        begin = tokenizer.end_token
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=tokenizer.end_token, bos_token=begin,
        pad_token=pad, chat_template=template, clean_up_tokenization_spaces=False,
        model_max_length=arch.block_size, model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip


def save_tokenizer(converted: Any, tokenizer: Tokenizer, arch: Architecture, folder: Path) -> None:
    """Under a class that both versions of transformers have, and that runs tokenizer.json as it stands."""
    if vision := arch.vision:
        size = {"height": arch.image_size, "width": arch.image_size}
        images = transformers.CLIPImageProcessorPil(
            size=size, crop_size=size, do_center_crop=False, image_mean=vision["mean"], image_std=vision["std"]
        )
        processor = transformers.LlavaProcessor(
            images, converted, vision["config"]["patch_size"], chat_template=converted.chat_template
        )
        processor.save_pretrained(folder)
    converted.save_pretrained(folder)
    core, config = read_config(folder / "tokenizer.json"), read_config(folder / "tokenizer_config.json")
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["added_tokens_decoder"] = {token.pop("id"): token for token in core["added_tokens"]}
    config.pop("add_prefix_space", None)
    if "add_prefix_space" in (step := core["pre_tokenizer"] or {}):  # or version 4 sets it to false
        config["add_prefix_space"] = step["add_prefix_space"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
    (folder / "vocabulary.json").write_text(tokenizer.dumps())  # our own form of it
    if original := tokenizer.spec.get("sentencepiece"):
        (folder / "tokenizer.model").write_bytes(base64.b64decode(original))
    loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    text = tokenizer.decode(range(0, tokenizer.size, tokenizer.size // 500 + 1))
    if loaded(text, add_special_tokens=False).input_ids != tokenizer.encode(text, specials=True).tolist():
        warn("AutoTokenizer gives this export other ids; load its tokenizer with PreTrainedTokenizerFast")
