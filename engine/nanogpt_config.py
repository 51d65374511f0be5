"""nanoGPT's config/*.py as a recipe. The file is parsed and never run: it may assign constants, and sums of them."""

import ast
import math
from functools import cache
from operator import add, floordiv, mod, mul, sub, truediv
from pathlib import Path
from typing import Any

from resume import but_for
from settings import Settings, full_key
from trainer_config import SECTION_OF
from utils import UserError, say

# What nanoGPT trains where its config is silent. The device, the precision and compiling are left to `auto`.
DEFAULTS = {
    "arch": "gpt2", "mlp": "exact_gelu", "n_layer": 12, "n_head": 12, "n_embd": 768, "bias": False, "dropout": 0.0,
    "dataset": "openwebtext", "out_dir": "out", "block_size": 1024, "batch_size": 12, "gradient_accumulation_steps": 40,
    "max_iters": 600_000, "learning_rate": 6e-4, "weight_decay": 0.1, "beta1": 0.9, "beta2": 0.95, "grad_clip": 1.0,
    "eval_interval": 2000, "eval_iters": 200, "log_interval": 1,
}  # fmt: skip
DECAY_DEFAULTS = {"warmup_iters": 2000, "lr_decay_iters": 600_000, "min_lr": 6e-5}
OPERATORS: dict[type, Any] = {
    ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: truediv, ast.FloorDiv: floordiv, ast.Mod: mod, ast.Pow: pow,
}  # fmt: skip
say_once = cache(say)  # a launch reads its recipe several times


def evaluate(node: ast.expr, known: Settings) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return known[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -evaluate(operand, known)
        case ast.BinOp(left, operation, right):
            work, a, b = OPERATORS[type(operation)], evaluate(left, known), evaluate(right, known)
            if work is not add:
                work(1.0 * a, 1.0 * b)  # floats fail at once on text, and on a result that would fill the memory
            return work(a, b)
    raise TypeError


def assignments(path: Path) -> Settings:
    """The values of the file's keys. A name that only later lines use is no key."""
    try:
        tree = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise UserError(f"{error}; write lines of `key = value`, and save {path} as UTF-8") from None
    values: Settings = {}
    for line in tree.body:
        where = f"{path}, line {line.lineno}"
        match line:
            case ast.Import() | ast.ImportFrom() | ast.Expr(ast.Constant()):
                pass
            case ast.Assign([ast.Name(name)], value):
                try:
                    values[name] = evaluate(value, DEFAULTS | DECAY_DEFAULTS | values)
                except (KeyError, TypeError, ArithmeticError):
                    if name != "wandb_run_name":  # nanoGPT's own configs put the time there
                        raise UserError(f"{where}: {name} is no constant, and no code is run; write it out") from None
                    say_once(f"note: {where}: {name} is no constant, so wandb gets the run folder's name")
            case _:
                raise UserError(f"{where}: this file is parsed and not run; write `key = value`")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return but_for(values, used - {"dataset", *SECTION_OF})


def read_nanogpt_config(path: Path) -> Settings:
    given = assignments(path)
    values: Settings = DEFAULTS | (DECAY_DEFAULTS if given.get("decay_lr", True) else {}) | given
    values.pop("always_save_checkpoint", None)  # there it chooses between the best and the last; a run here keeps both
    sizes = [values["eval_iters"], values["batch_size"], values["block_size"]]
    if all(isinstance(size, int) for size in sizes):
        values.setdefault("eval_tokens", math.prod(sizes))
        del values["eval_iters"]
    data = Path(f"data/{values.pop('dataset')}")
    if not data.exists():  # then it is in the config's own checkout
        data = path.resolve().parent.parent / data
    values.setdefault("train", data / "train.bin")
    if (data / "val.bin").exists():
        values.setdefault("val", data / "val.bin")
    return {full_key(name): None if value is None else str(value) for name, value in values.items()}
