"""Train a language model.

    python train.py [RECIPE.yaml] [key=value ...]         without a recipe: config.yaml
    python train.py data.train=my.txt                     on your own text
    python train.py init_from=resume                      go on, exactly where it stopped
    torchrun --standalone --nproc_per_node=8 train.py     the same run on 8 GPUs

A key needs no section, but section.key works too.
"""

import utils  # first, because it imports torch the quick way

# isort: split
import json
import math
import os
import shlex
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from checkpoint import Saver, State, claim, write_settings
from data import load_text, text_batch
from data.order import Batch, my_share
from metrics import Log, means, peak_flops, say_evaluation
from model import Model
from optim import Strategy
from settings import DEFAULTS, Launch, changed, merge, needs_objectives, nest, read_launch, without_secrets
from trainer_config import Architecture, TrainingConfig
from utils import autocast, command, gather, optional, rank, require, say, seed_from, sum_over_ranks, world_size

COMPILE_PAYS_AFTER = 6e13  # FLOPs in a run, or ten minutes on a CPU; compiling takes about a minute


class Task:
    """Pretraining from scratch: the data, the model, the loss and its evaluation. objectives/ has the other tasks."""

    frozen: list[str] = []  # weights that checkpoints leave to the model that the run began from
    fixed_shapes = True  # of its batches
    eagerly: Any = nullcontext  # see speedups.py

    def __init__(self, launch: Launch, device: torch.device, dtype: str) -> None:
        self.launch, self.config, self.device, self.dtype = launch, launch.config, device, dtype
        self.tokenizer, self.data = load_text(launch.config, launch.origin)
        self.arch = architecture(launch, vocab_size=self.tokenizer.padded_size)

    def make_model(self, checkpoint: Any) -> None:
        self.model = Model(self.arch)
        self.multiplied_params = self.model.multiplied_params()
        if list(self.model.buffers()):
            require("errors:refuse_random_buffers")(self.model)
        if checkpoint:
            checkpoint.load_weights(self.model)
        self.model.to(self.device)

    def begin(self) -> None:
        """Called once the run's folder has been written."""

    def collate(self, rows: list) -> Batch:
        """A micro-batch of these rows, of which there may be none."""
        return text_batch(rows)

    def next_step(self, state: State) -> list[Batch]:
        """This rank's micro-batches of the next update."""
        cfg = self.config.training
        parts = my_share(range(state.rows, state.rows + cfg.rows_per_step), cfg.batch_size)
        return [self.collate(list(map(self.data.row, part))) for part in parts]

    def loss(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict]:
        """The loss summed over `batch.count`; and to log, by name, a sum and what it is a sum over."""
        loss, _ = model(**batch.inputs)
        return loss, {"loss": (loss.detach(), batch.count)}

    def score(self, rows: list) -> dict:
        """The sums of some validation rows. Bits per byte compares across tokenizers."""
        batch = self.collate(rows)
        lengths = torch.from_numpy(self.tokenizer.byte_lengths)[batch.inputs["targets"]]
        n_bytes = (lengths * batch.inputs.get("weights", 1)).sum()
        loss, _ = self.model(**batch.to(self.device).inputs)
        return {"loss": (loss, batch.count), "bpb": (loss / math.log(2), n_bytes)}

    def row_count(self, rows: Any) -> int:
        """How many of them an evaluation sees."""
        cfg = self.config.training
        most = 16 * cfg.eval_iters if cfg.eval_tokens is None else math.ceil(cfg.eval_tokens / cfg.block_size)
        return min(len(rows), most or len(rows))

    def scores(self, rows: Any, count: int) -> list[dict]:
        """Of `count` rows that are spread evenly: the same ones, whatever the batch size and the ranks."""
        parts = my_share(range(count), self.config.batch_size)
        return [self.score([rows.get(index * len(rows) // count, 0) for index in part]) for part in parts]

    def evaluate(self, step: int) -> dict:
        """It changes no training state and draws no random numbers."""
        rows = self.data.val.get("", [])
        with self.evaluating():
            return means(self.scores(rows, self.row_count(rows)), "val/")

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with self.eagerly(), torch.no_grad(), autocast(self.device, self.dtype):
            yield
        self.model.train()

    def sample(self) -> str:
        """Continue the start of the validation data."""
        ids = next(iter((self.data.val or self.data.train).values())).get(0, 0)[:8].tolist()
        for _ in range(self.config.sample_tokens):
            logits, _ = self.model(torch.tensor([ids[-self.arch.block_size :]], device=self.device), select=[-1])
            ids.append(int((logits[0, : self.tokenizer.size] / 0.8).softmax(0).multinomial(1)))
        return self.tokenizer.decode(ids)


def architecture(launch: Launch, **new: Any) -> Architecture:
    """The stored one if there is one, with the settings that a resume may change."""
    config = launch.config
    shape = config.model.model_dump() | config.training.model_dump(include={"block_size", "bias", "layer_sharing"})
    values = launch.record["architecture"] if launch.origin else shape | new
    return Architecture(**values | {"dropout": config.dropout, "aux_loss_coef": config.aux_loss_coef})


def train(launch: Launch, on_exit: ExitStack) -> None:
    """Set everything up, and hand it to `loop`. The folder is written last, so a launch that fails leaves it be."""
    folder, config = launch.folder, launch.config
    used = folder.exists() or config.overwrite
    if used:
        on_exit.enter_context(require("reuse:claim_used")(launch))

    # ---- the device, and the other ranks
    device = utils.pick_device(config.device)
    dtype = utils.pick_dtype(config.dtype, device)
    utils.tune(device)
    is_spread = world_size() > 1 or config.strategy != "ddp"
    make_strategy = require("ddp:join_ranks")(config, device, on_exit) if is_spread else Strategy

    # ---- where we are, the data and the model. Every rank draws the same initial weights.
    checkpoint = require("resume:find_checkpoint")(folder, "last", "") if launch.resumed else launch.parent
    state = checkpoint.state if checkpoint else State()
    task = (require("objectives:make_task") if needs_objectives(config) else Task)(launch, device, dtype)
    if config.dry_run:
        return require("engine.dry_run:dry_run")(launch, task, state)
    torch.manual_seed(config.seed % 2**64)
    task.make_model(checkpoint)
    cfg, flops = plan(task, state)
    if cfg.eval_only:
        return say_evaluation(state.step, task.evaluate(state.step))
    strategy = make_strategy(task.model, cfg, device)
    groups = strategy.optimizer.param_groups
    rates = [f"{group['name']} ({len(group['params'])}) {cfg.lr_multiplier * group['lr']:.3g}" for group in groups]
    say("peak rates: " + ", ".join(rates))
    run_flops = cfg.max_iters * cfg.rows_per_step * cfg.block_size * flops
    if device.type == "cuda" or (run_flops > COMPILE_PAYS_AFTER if cfg.compile == "auto" else cfg.compile):
        require("speedups:speed_up")(task, cfg, run_flops / COMPILE_PAYS_AFTER)
    facts = {
        "data": task.data.fingerprint,
        "files": task.data.files,
        "val_data": f"{task.data.val_fingerprint} {list(map(task.row_count, task.data.val.values()))}",
        "tokenizer": task.tokenizer.fingerprint,
        "last_step": cfg.max_iters,
        "flops_per_token": flops,
        "architecture": task.arch.model_dump(),
        "settings": merge(DEFAULTS, changed(config)),
        "partial": bool(task.frozen or launch.record.get("partial")),  # older checkpoints may still need the base
    }
    schedule = learning_rate
    if checkpoint:
        schedule = require("continuation:go_on")(launch, checkpoint, strategy, facts, schedule)
    launch.record.update(facts)
    state.val_data = facts["val_data"]
    log = Log(folder, cfg, state, peak_flops(device, dtype) * world_size() / flops)
    if cfg.wandb_log and rank() == 0:
        log.listeners["wandb"] = require("wandb_log:Wandb")(launch)
    if cfg.tensorboard or cfg.log_layers or cfg.log_attention or cfg.profile_steps:
        require("engine.probes:add_probes")(log, strategy)
    if find_spec("engine") and rank() == 0:  # plots and provenance: a copy without them trains the same weights
        require("engine:add_extras")(launch, log)

    # ---- the folder
    gather(None)  # every rank has read it
    if rank() == 0:
        if not used:
            on_exit.enter_context(claim(folder))
        is_new = not (launch.origin or any(folder.glob("[!.]*")))
        with nullcontext() if is_new else require("reuse:make_way")(launch, state.step):
            write_settings(folder, launch.record, nest(facts["settings"]), launch.resumed)
            if not launch.resumed:
                utils.write_atomically(folder / "vocabulary.json", json.dumps(task.tokenizer.spec))
        task.begin()
    gather(None)
    log.tell("start")

    # ---- train
    with catch_signals() as signals, Saver(folder, strategy, task.frozen, device.type != "cpu") as saver:
        ended_by = loop(task, strategy, schedule, state, saver, log, signals)
        log.bar.close()
        log.tell("close")
    stopped = max(gather(max(signals, default=0)))
    if cfg.sample_tokens and not stopped and rank() == 0:
        with optional("the closing sample"), task.evaluating():
            if text := task.sample():
                say(f"---- sample\n{text}\n----")
    say_what_next(launch, state, ended_by, task.arch.reward_head)
    if stopped:
        raise SystemExit(128 + stopped)


def plan(task: Task, state: State) -> tuple[TrainingConfig, int]:
    """The training settings with the budget and schedule in steps; and the FLOPs of a token."""
    cfg, data, arch = task.config.training.model_copy(), task.data, task.arch
    tokens = cfg.max_tokens or (cfg.tokens_per_param or 0) * task.multiplied_params
    if cfg.epochs or tokens:  # earlier steps may have had another size
        rows = cfg.epochs * data.rows_per_epoch if cfg.epochs else tokens / data.tokens_per_row - state.earlier_rows
        cfg.max_iters = state.step + math.ceil(max(0, math.ceil(rows) - state.rows) / cfg.rows_per_step)
    if cfg.warmup_ratio is not None:
        cfg.warmup_iters = math.ceil(cfg.warmup_ratio * cfg.max_iters)
    elif cfg.warmup_iters is None:
        cfg.warmup_iters = min(2000, cfg.max_iters // 20)
    if cfg.min_lr is None:
        cfg.min_lr = cfg.learning_rate / 10
    cfg.lr_decay_iters, cfg.dtype = cfg.lr_decay_iters or cfg.max_iters, task.dtype  # type: ignore[assignment]
    if cfg.lr_schedule not in ("cosine", "warmup_stable_decay") or not cfg.decay_lr:
        require("engine.schedules:plan_schedule")(cfg, task)

    steps = max(0, cfg.max_iters - state.step)
    rows = steps * cfg.rows_per_step
    epochs = (state.rows + rows) / data.rows_per_epoch
    if cfg.ngram_lr and epochs > 1.1:
        require("data.repeats:drop_table")(task)
    say(
        f"{arch.arch} {arch.n_layer} x {arch.n_embd}, {sum(map(torch.numel, task.model.parameters())):,} parameters; "
        f"{steps:,} steps and {rows * data.tokens_per_row:,.0f} tokens to go; "
        f"{world_size()} x {task.device.type}, {cfg.dtype}"
    )
    alone = f"data: {data.rows_per_epoch / data.repeats:,.0f} rows, {epochs:.2f} epochs"
    say(data.mixture.report(state.rows + rows) if data.mixture else alone)
    # Forward and backward, counted as in the PaLM paper's appendix B.
    return cfg, 6 * task.multiplied_params + 12 * arch.n_layer * arch.n_head * arch.head_width * cfg.block_size


def learning_rate(cfg: Any, step: int, val_losses: list, seconds: float = 0) -> float:
    """The rate of the update that follows `step` finished ones: a linear warm-up, and then down to min_lr."""
    end, warmup = cfg.lr_decay_iters, cfg.warmup_iters
    if cfg.max_minutes:
        step = require("engine.schedules:step_on_the_clock")(cfg, step, seconds)
    if step < warmup:
        first = cfg.learning_rate / (warmup + 1) if cfg.initial_lr is None else cfg.initial_lr  # no update is wasted
        return first + (cfg.learning_rate - first) * step / warmup
    if cfg.lr_schedule == "cosine":
        height = (1 + math.cos(math.pi * min(1, (step - warmup) / max(1, end - warmup)))) / 2
    elif cfg.lr_schedule == "warmup_stable_decay":
        height = min(1, max(0, end - step) / (cfg.decay_fraction * end))
    else:
        return require("engine.schedules:SCHEDULES")[cfg.lr_schedule](cfg, step, val_losses)
    return cfg.min_lr + (cfg.learning_rate - cfg.min_lr) * height


def loop(task: Task, strategy: Strategy, schedule: Any, state: State, saver: Saver, log: Log, signals: list) -> str:
    """Evaluate, save and update in turn, until a signal comes or a limit is met. Returns how to raise that limit."""
    cfg = strategy.cfg

    def due(interval: int | None) -> bool:
        return bool(interval and state.step and state.step % interval == 0)

    def evaluate() -> None:
        results = task.evaluate(state.step)
        if not math.isfinite(results.get("val/loss", 0)):
            raise require("errors:not_finite")(state.step)
        state.evaluations.append(state.step)
        if "val/loss" in results:
            state.val_losses.append((state.step, results["val/loss"]))
            state.stalls = sum(step > (state.best_step or 0) for step, _ in state.val_losses)
        if results:
            say_evaluation(state.step, results)
        log.add(results)

    if state.step == 0 and cfg.eval_at_start and not state.evaluated:
        evaluate()
    while True:
        # Ranks must agree on the time and on when to stop, though only one of them may have been signalled.
        interrupted, seconds = sum_over_ranks(len(signals), state.seconds * (rank() == 0))
        limits = {
            f"max_iters={2 * state.step}": state.step >= cfg.max_iters,
            f"max_minutes={2 * (cfg.max_minutes or 0):g}": seconds >= 60 * (cfg.max_minutes or math.inf),
            "early_stopping=null": state.stalls >= (cfg.early_stopping or math.inf),
        }
        ended_by = next(filter(limits.get, limits), "")
        if interrupted or ended_by:
            break
        if due(cfg.eval_interval) and not state.evaluated:
            evaluate()
            saver.save(state)
            continue
        if due(cfg.save_interval) or state.step in cfg.keep_steps:
            saver.save(state)
        log.end_step()

        started = time.perf_counter()
        lr = cfg.lr_multiplier * schedule(cfg, state.step, state.val_losses, seconds)
        for group in strategy.optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        grad_norm = update(cfg, task, strategy, state, log)
        logging = due(cfg.log_interval) or state.step == cfg.max_iters
        if logging or due(cfg.eval_interval) or due(cfg.save_interval) or state.step in cfg.keep_steps:
            log.check()  # this waits for the device, so its queued work is on the clock
        state.seconds += time.perf_counter() - started
        log.bar.update()
        if logging:  # add your own metrics here: each weight still has this step's clipped `grad`
            metrics: dict[str, Any] = {"lr": lr, "grad_norm": grad_norm}
            log.add_training(metrics)
        if saver.pending.done():
            saver.wait()  # a failure shows now, and not at the next save

    log.check()
    if ended_by:
        state.kept.append(state.step)  # a finished run's end stays, also if it is extended
    saver.save(state)  # before the last evaluation, so that a failure there cannot lose the model
    saver.wait()
    if not interrupted and not state.evaluated:
        evaluate()
        saver.save(state)
        saver.wait()
    log.end_step()
    return ended_by


def update(cfg: TrainingConfig, task: Task, strategy: Strategy, state: State, log: Log) -> Tensor:
    """One step, which `state` moves past. Returns the gradient's norm."""
    optimizer, scaler, device = strategy.optimizer, strategy.scaler, task.device
    generator = torch.default_generator if device.type == "cpu" else getattr(torch, device.type)
    generator.manual_seed(seed_from(cfg.seed, state.step, rank()))  # so that a resume repeats the dropout
    optimizer.zero_grad()

    # Each micro-batch gives a sum, which is divided by the count of the whole step on all ranks. So the gradient is
    # the same however the step is split. DDP and FSDP average over ranks, which world_size undoes.
    batches = task.next_step(state)
    count, tokens = sum_over_ranks(sum(batch.count for batch in batches), sum(batch.tokens for batch in batches))
    no_sync = getattr(strategy.wrapped, "no_sync", nullcontext)  # DDP need only average after the last micro-batch
    total: Any = 0
    for batch in batches:
        with nullcontext() if batch is batches[-1] else no_sync():
            with autocast(device, cfg.dtype):
                loss, sums = task.loss(strategy.wrapped, batch.to(device))
            scaler.scale(loss * (world_size() / count)).backward()
        total += loss.detach() / count
        log.unlogged.append(sums)

    scaler.unscale_(optimizer)
    clipped = [weight for group in optimizer.param_groups if group.get("clipped", True) for weight in group["params"]]
    grad_norm = strategy.clip(clipped)
    scaler.step(optimizer)
    scaler.update()
    state.step += 1
    state.rows += cfg.rows_per_step
    state.tokens += int(tokens)
    log.unchecked.append((state.step, total, grad_norm))
    return grad_norm


@contextmanager
def catch_signals() -> Iterator[list[int]]:
    """Yield the list of the signals received so far. A second Ctrl-C leaves at once."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        if signal.SIGINT in received and number in (signal.SIGINT, signal.SIGTERM):  # torchrun relays it as SIGTERM
            require("errors:leave_at_once")()
        received.append(number)
        if len(received) == 1 and rank() == 0:
            with suppress(OSError):
                os.write(2, b"\nfinishing this step and saving; a second Ctrl-C leaves at once\n")

    with ExitStack() as handlers:
        for number in signal.Signals:
            ignored = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN  # as under nohup
            if number.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") and not ignored:
                with suppress(ValueError):  # only the main thread may handle signals
                    handlers.callback(signal.signal, number, signal.signal(number, note))
        yield received


def say_what_next(launch: Launch, state: State, more: str, scores: bool) -> None:
    config = launch.config
    where = shlex.quote(f"out_dir={config.out_dir if config.pretrained_models == 'runs' else launch.folder.resolve()}")
    start = require("ddp:train_command")() if world_size() > 1 else command("train")
    if "early_stopping" in more:
        say(f"stopped early: no evaluation has beaten that of step {state.best_step}")
    say(f"saved step {state.step} in {launch.folder}")
    say(f"score:   {command('evaluate')} {where} score=FILE" if scores else f"sample:  {command('sample')} {where}")
    losses = dict(state.val_losses)
    if more and losses.get(state.step, -math.inf) > losses.get(0, math.inf):
        return require("errors:say_worse")(losses)
    say(f"resume:  {start} init_from=resume {where} {more}".strip())


def main(argv: list[str]) -> Path:
    """Returns the run's folder."""
    if {"-h", "--help"} & set(argv):
        require("errors:exit_with_help")(__doc__)
    launch = read_launch(argv)
    launch.record["arguments"] = without_secrets(argv)
    with ExitStack() as on_exit:
        train(launch, on_exit)
    return launch.folder


if __name__ == "__main__":
    utils.run_command(main)
