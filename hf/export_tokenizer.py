"""Any of our tokenizers as a transformers one that gives the same ids."""

import base64
import json
from pathlib import Path
from typing import Any

from data.tokenizer import GPT2_SIZE, IMAGE, Tokenizer
from hf.export_config import edited
from trainer_config import Architecture
from utils import require, warn

# Processors give a message's content as a list of parts, and our templates take text.
JOIN_PARTS = (
    "{% set all = namespace(messages=[]) %}{% for m in messages %}{% set text %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}{% endset %}"
    "{% set all.messages = all.messages + [{'role': m.role, 'content': text}] %}{% endfor %}"
    "{% set messages = all.messages %}"
)


def byte_pair_core(tokenizer: Tokenizer) -> Any:
    """tiktoken keeps only each token's rank. Its merges are the ways of cutting a token into two other tokens."""
    library, alphabet = require("tokenizers"), require("transformers.convert_slow_tokenizer").bytes_to_unicode()
    pattern, base = tokenizer.spec.get("pattern"), tokenizer.base
    ranks = base.ranks if pattern else {bytes([byte]): byte for byte in range(256)}
    spelled = {token: "".join(alphabet[byte] for byte in token) for token in ranks}
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    merges = [(spelled[left], spelled[right]) for left, right in cuts if left in ranks and right in ranks]
    names = {rank: spelled[token] for token, rank in ranks.items()}
    names |= {id: name for name, id in base.specials.items()}
    vocabulary = {names.get(id, f"<|unused {id}|>"): id for id in range(base.size)}
    core, steps = library.Tokenizer(library.models.BPE(vocabulary, merges, ignore_merges=True)), library.pre_tokenizers
    core.decoder, core.pre_tokenizer = library.decoders.ByteLevel(), steps.ByteLevel(add_prefix_space=False)
    if pattern and base.size != GPT2_SIZE:  # ByteLevel has GPT-2's pattern built in
        # Oniguruma reads `{1,3}+` as a repetition, and `$` as the end of any line.
        split = steps.Split(library.Regex(pattern.replace("{1,3}+", "{1,3}").replace("$", r"\z")), "isolated")
        core.pre_tokenizer = steps.Sequence([split, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    return core


def convert_tokenizer(tokenizer: Tokenizer, arch: Architecture) -> Any:
    library, spec = require("tokenizers"), tokenizer.spec
    if spec["kind"] == "huggingface":
        core = library.Tokenizer.from_str(json.dumps(spec["tokenizer"]))
    elif spec["kind"] == "char":
        vocabulary = {char: id for id, char in enumerate(spec["alphabet"])}
        # The unknown token is not in the vocabulary, so a strange character raises, as with us.
        core = library.Tokenizer(library.models.BPE(vocabulary, [], unk_token="<unknown character>"))
        core.decoder = library.decoders.Fuse()
    else:
        core = byte_pair_core(tokenizer)
    if spec["kind"] != "huggingface":  # which has its own
        core.add_special_tokens(list(tokenizer.specials))
    core.add_tokens([library.AddedToken(name, normalized=False) for name in tokenizer.added])
    # A classifier reads the last token that is not padding, so its padding must not be the end token.
    pad = "<|padding|>" if arch.reward_head else tokenizer.end_token
    template = JOIN_PARTS + spec["chat_template"] if arch.vision else spec.get("chat_template")
    begin = spec.get("begin")
    if begin is None and "bos_token" not in (template or ""):  # in training, the template wrote nothing for it
        begin = tokenizer.end_token
    return require("transformers").PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=tokenizer.end_token, bos_token=begin,
        pad_token=pad, chat_template=template, clean_up_tokenization_spaces=False,
        model_max_length=arch.block_size, model_input_names=["input_ids", "attention_mask"],
    )  # fmt: skip


def save_tokenizer(converted: Any, tokenizer: Tokenizer, folder: Path) -> None:
    """Under a class that both versions of transformers have, and that runs tokenizer.json as it stands."""
    converted.save_pretrained(folder)
    core = json.loads((folder / "tokenizer.json").read_bytes())
    with edited(folder / "tokenizer_config.json") as config:
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config["added_tokens_decoder"] = {token.pop("id"): token for token in core["added_tokens"]}
        config.pop("add_prefix_space", None)
        if "add_prefix_space" in (core["pre_tokenizer"] or {}):  # or version 4 sets it to false
            config["add_prefix_space"] = core["pre_tokenizer"]["add_prefix_space"]
    if "sentencepiece" in tokenizer.spec:
        (folder / "tokenizer.model").write_bytes(base64.b64decode(tokenizer.spec["sentencepiece"]))
    loaded = require("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    text = tokenizer.decode(range(0, tokenizer.size, tokenizer.size // 500 + 1))
    if loaded(text, add_special_tokens=False).input_ids != tokenizer.encode(text, specials=True).tolist():
        warn(f"AutoTokenizer makes a {type(loaded).__name__} of this, with other ids; use PreTrainedTokenizerFast")


def save_processor(tokenizer: Any, arch: Architecture, folder: Path) -> None:
    assert arch.vision is not None
    transformers, size = require("transformers"), {"height": arch.image_size, "width": arch.image_size}
    images = transformers.CLIPImageProcessorPil(
        size=size, crop_size=size, do_center_crop=False, image_mean=arch.vision["mean"], image_std=arch.vision["std"]
    )
    processor = transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=arch.vision["config"]["patch_size"],
        image_token=IMAGE,
        chat_template=tokenizer.chat_template,
    )
    processor.save_pretrained(folder)
