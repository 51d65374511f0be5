"""nanoGPT's config/*.py as a recipe. The file is parsed and never run: it may assign constants, and sums of them."""

import ast
import functools
import operator
from pathlib import Path
from typing import Any

from errors import KEYS, suggest
from settings import FIELDS, Settings, full_key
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
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow,
}  # fmt: skip
LARGEST = 1e30  # of any number, so that no line can take long
say_once = functools.cache(say)  # a launch reads its recipe several times


def evaluate(node: ast.expr, known: dict[str, Any]) -> Any:
    """Raises a ValueError or an ArithmeticError for what is no constant."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float | str | None):
        return node.value
    if isinstance(node, ast.Name) and node.id in known:
        return known[node.id]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return evaluate(ast.BinOp(ast.Constant(0), ast.Sub(), node.operand), known)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        left, right = evaluate(node.left, known), evaluate(node.right, known)
        work = OPERATORS[type(node.op)]
        if isinstance(left, str) and isinstance(right, str) and work is operator.add and len(left + right) < 4096:
            return left + right
        numbers = isinstance(left, int | float) and isinstance(right, int | float)
        if numbers and abs(work(float(left), float(right))) < LARGEST:
            return work(left, right)
    raise ValueError


def assignments(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The values of the file's keys, and the lines that cannot be read. A name that only later lines use is no key."""
    if path.stat().st_size > 2**20:
        raise UserError(f"{path} is over 1 MB, so it is no config; to train on it, pass data.train={path}")
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise UserError(f"{path}, line {line}: {cause}; write `key = value`, and save it as UTF-8") from None
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    known, values, problems = DEFAULTS | DECAY_DEFAULTS, {}, []
    for line in tree.body:
        where = f"{path}, line {line.lineno}"
        is_comment = isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
        if is_comment or isinstance(line, ast.Import | ast.ImportFrom):
            continue
        if not (isinstance(line, ast.Assign) and len(line.targets) == 1 and isinstance(line.targets[0], ast.Name)):
            problems.append(f"{where}: this file is parsed and not run; write `key = value`")
            continue
        name = line.targets[0].id
        try:
            known[name] = evaluate(line.value, known)
            if name == "dataset" or full_key(name) in FIELDS:
                values[name] = known[name]
            elif name not in used:
                problems.append(f"{where}: unknown key {name}; {suggest(name, KEYS)}")
        except (ValueError, ArithmeticError, RecursionError):
            if name == "wandb_run_name":  # nanoGPT's own configs put the time there
                say_once(f"note: {where}: {name} is no constant, so wandb gets the run folder's name")
            else:
                problems.append(f"{where}: {name} is no constant, and this file is parsed and not run; write its value")
    return values, problems if values or problems else [f"{path} sets nothing; write lines of `key = value`"]


def read_nanogpt_config(path: Path) -> Settings:
    given, problems = assignments(path)
    if problems:
        raise UserError("\n".join(problems))
    values: dict[str, Any] = DEFAULTS | (DECAY_DEFAULTS if given.get("decay_lr", True) else {}) | given
    values.pop("always_save_checkpoint", None)  # there it chooses between the best and the last; a run here keeps both
    if not values.get("wandb_log"):
        values = {name: value for name, value in values.items() if not name.startswith("wandb_")}
    sizes = [values[name] for name in ("eval_iters", "batch_size", "block_size")]
    if all(isinstance(size, int) for size in sizes):
        values.setdefault("eval_tokens", sizes[0] * sizes[1] * sizes[2])
        del values["eval_iters"]
    data = Path("data", str(values.pop("dataset")))
    in_checkout = path.resolve().parent.parent / data
    data = in_checkout if in_checkout.exists() and not data.exists() else data
    values.setdefault("train", data / "train.bin")
    if (data / "val.bin").exists():
        values.setdefault("val", data / "val.bin")
    return {full_key(name): None if value is None else str(value) for name, value in values.items()}
