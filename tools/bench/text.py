"""The cases that write and tokenize text."""

from functools import partial

from tools.bench.options import Options
from tools.bench.race import Sides, compare, fresh, job, native_dtype


def compare_sampling(options: Options, tokens: int, device: str, nanogpt: bool) -> None:
    title, native = f"{tokens:,} tokens from GPT-2 124M", native_dtype(device)
    side = partial(job, tokens=tokens, device=device, dtype=native)
    ours: Sides = {"trainlet": partial(side, "our_sample")}
    peers: Sides = {f"transformers, {native}": partial(side, "transformers_sample")}
    if device == "cpu":
        peers["transformers, float32"] = partial(side, "transformers_sample", dtype="float32")
    compare(title, "seconds", options.repeats, ours, peers)
    if nanogpt:
        peer = partial(job, "nanogpt_sample", tokens=tokens, checkout=options.nanogpt)
        compare(title, "seconds", options.repeats, ours, {"nanoGPT": peer})


def sample(options: Options) -> None:
    compare_sampling(options, 256, "cpu", nanogpt=bool(options.nanogpt))


def decoding(options: Options) -> None:
    """With the prompt, this fills GPT-2's context, where the cache matters most."""
    compare_sampling(options, 1023, options.device, nanogpt=False)


def tokenize(options: Options) -> None:
    file, text = fresh() / "100MB.txt", options.text.read_bytes()
    file.write_bytes(text * (10**8 // len(text) + 1))
    ours: Sides = {"trainlet": lambda: job("our_tokenize", file=file, cache=fresh())}
    peers: Sides = {"bare tiktoken": partial(job, "bare_tokenize", file=file)}
    compare("Tokenizing 100 MB", "seconds", options.repeats, ours, peers)
