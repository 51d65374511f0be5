"""Train a language model.

    python train.py [RECIPE.yaml] [key=value ...]         without a recipe: config.yaml
    python train.py data.train=my.txt                     on your own text
    python train.py init_from=resume                      go on, exactly where it stopped
    torchrun --standalone --nproc_per_node=8 train.py     the same run on 8 GPUs

A bare key means training.KEY if that exists, else the one section that has it; section.key always works.
"""

import utils  # first, because it imports torch the quick way

# isort: split
import math
import os
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.build import blank_model, build_model, needs_building
from engine.checkpoint import State
from engine.compiling import block_options, compile_the_rest, should_compile
from engine.farewell import say_what_next, what_ended
from engine.hardware import loss_scaler, pick_device, pick_dtype, tune
from engine.health import check_steps, stop_at, warn_of_new_rate
from engine.kernels import choose_kernels
from engine.launch import open_run
from engine.means import Sums, means_of
from engine.memory import explain_out_of_memory
from engine.metrics import Log, say_evaluation
from engine.plan import describe_run, plan_run
from engine.rendezvous import explain_lost_rank, fresh_store, pick_backend
from engine.run import Run
from engine.saving import Saver
from engine.sharding import clip_shards, zero1
from engine.signals import catch_signals
from engine.speed import Speedometer
from engine.torch_private import quick_start
from engine.weights import frozen_weights
from model import Model
from objectives import OBJECTIVES, Objective
from objectives.closing_sample import show_sample
from trainer_config import TrainingConfig
from utils import gather, rank, seed_from, sum_over_ranks, world_size


def train(run: Run) -> None:
    """Set everything up, and hand it to `loop`."""
    config, sharded = run.config, run.config.parallel.sharded

    # ---- the device, and the other ranks. torchrun starts one process for each GPU.
    local_rank = int(os.environ["LOCAL_RANK"]) if "LOCAL_RANK" in os.environ else None
    device = pick_device(config.training.device, local_rank)
    dtype = pick_dtype(config.training.dtype, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    tune(device, sharded)
    if (world_size() > 1 or sharded) and not dist.is_initialized():
        backend = pick_backend(config.training.backend, device)
        timeout = timedelta(seconds=config.parallel.timeout)
        store = fresh_store(timeout)
        dist.init_process_group(backend, store=store, rank=rank(), world_size=world_size(), timeout=timeout)

    # ---- where we are, and the data. The objective turns data into batches, and batches into a loss.
    checkpoint = run.last_checkpoint()
    state = checkpoint.state if checkpoint else State()
    objective = OBJECTIVES[config.training.objective](run, device, dtype)
    state.validate_on(objective.val_data)
    cfg = plan_run(config, objective.arch, run.start, objective.data, state, device, dtype)  # its budget is in steps
    if cfg.dry_run:
        return

    # ---- the model. Every rank draws the same initial weights.
    torch.manual_seed(cfg.seed % 2**64)
    if checkpoint or run.start or needs_building(config):  # loading, adapters or FSDP, a block at a time
        model = blank_model(objective.arch)
        build_model(model, config, run.start, checkpoint, device, dtype)
    else:
        model = Model(objective.arch).to(device)
    fixed_shapes = objective.fixed_shapes(config)
    choose_kernels(model, config, device, dtype, fixed_shapes and not objective.joins_documents)
    if should_compile(model, cfg, device, fixed_shapes):
        for block in model.layers:  # in place, so no name changes; all blocks share one compiled graph
            block.compile(**block_options(device, fixed_shapes))
        compile_the_rest(model, device, dtype, objective.joins_documents)
    objective.attach(model)
    if cfg.eval_only:
        say_evaluation(state.step, objective.evaluate(state.step))
        return
    wrapped: nn.Module = model
    if world_size() > 1 and not sharded:
        may_idle = bool(model.arch.transformers)  # other families' models may have weights that a batch does not reach
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, find_unused_parameters=may_idle)

    # ---- the optimiser
    if config.parallel.strategy == "zero1" and world_size() > 1:
        optimizer = zero1(parameter_groups(model, cfg), lambda groups: make_optimizer(groups, cfg))
    else:
        optimizer = make_optimizer(parameter_groups(model, cfg), cfg)
    scaler = loss_scaler(device, dtype, config.parallel.offload)  # small gradients would vanish in float16
    frozen = frozen_weights(model, run.start)
    saver = Saver(run.folder, config, model, optimizer, scaler, frozen, device.type != "cpu", run.kept_steps(state))
    if checkpoint:
        saver.restore(checkpoint)

    # ---- train
    facts = describe_run(model, cfg, objective.tokenizer, objective.data.fingerprint, objective.val_data)
    run.begin(objective.arch, objective.tokenizer.dumps(), facts, state, bool(frozen))
    with catch_signals() as signals, saver:
        log = Log(run.folder, config, run.record["id"], state.step, cfg.max_iters)
        log.watch(model, optimizer, state, cfg)
        warn_of_new_rate(log.last_update, lambda step, seconds: learning_rate(cfg, step, state.val_losses, seconds))
        loop(cfg, wrapped.train(), objective, optimizer, scaler, state, saver, log, signals)
        log.close()
    if signal := max(gather(max(signals, default=0))):
        say_what_next(run.folder, config, state.step, None, objective.reward_head)
        raise SystemExit(128 + signal)
    show_sample(objective)
    say_what_next(run.folder, config, state.step, what_ended(cfg, state), objective.reward_head)


def parameter_groups(model: Model, cfg: TrainingConfig) -> list[dict[str, Any]]:
    """Matrices decay, and norms and biases do not. Each group's `lr` is its peak, and follows the schedule in scale."""
    tables, hidden = set(model.embedding_tables()), set(model.hidden_matrices())
    lr = cfg.learning_rate
    groups: dict[str, dict[str, Any]] = {
        "embeddings": {"params": [], "weight_decay": cfg.weight_decay, "lr": cfg.embedding_lr or lr},
        "n-grams": {"params": [], "weight_decay": cfg.weight_decay, "lr": cfg.embedding_lr or lr},
        "hidden": {"params": [], "weight_decay": cfg.weight_decay, "lr": lr},
        "other matrices": {"params": [], "weight_decay": cfg.weight_decay, "lr": lr},
        "vectors": {"params": [], "weight_decay": 0.0, "lr": lr},
    }
    for path, weight in model.named_parameters():
        if weight in tables:
            name = "n-grams" if path == "embed_ngrams.weight" else "embeddings"
        elif weight in hidden:
            name = "hidden"
        else:
            name = "other matrices" if weight.ndim > 1 else "vectors"
        if weight.requires_grad:
            groups[name]["params"].append(weight)
    return [group | {"name": name, "lr_scale": group["lr"] / lr} for name, group in groups.items() if group["params"]]


def make_optimizer(groups: list[dict[str, Any]], cfg: TrainingConfig) -> torch.optim.Optimizer:
    if cfg.optimizer != "adamw":
        from engine.optimizers import OPTIMIZERS

        return OPTIMIZERS[cfg.optimizer](groups, cfg)
    AdamW = quick_start(torch.optim.AdamW)  # the same class, less two seconds of imports
    return AdamW(groups, lr=cfg.learning_rate, betas=(cfg.beta1, cfg.beta2), eps=1e-8, fused=True)


def learning_rate(cfg: TrainingConfig, step: int, val_losses: list[tuple[int, float]], seconds: float = 0) -> float:
    """The rate of the update that follows `step` finished ones: a linear warm-up, then a cosine down to min_lr."""
    if cfg.max_minutes:
        from engine.schedules import step_on_the_clock

        step = step_on_the_clock(cfg, step, seconds)
    if step < cfg.warmup_iters and cfg.initial_lr is not None:
        return cfg.initial_lr + (cfg.learning_rate - cfg.initial_lr) * step / cfg.warmup_iters
    if step < cfg.warmup_iters:
        return cfg.learning_rate * (step + 1) / (cfg.warmup_iters + 1)  # never zero: no update is wasted
    if cfg.lr_schedule != "cosine":
        from engine.schedules import SCHEDULES

        return SCHEDULES[cfg.lr_schedule](cfg, step, val_losses)
    end = cfg.lr_decay_iters or cfg.max_iters
    progress = min(1.0, (step - cfg.warmup_iters) / max(1, end - cfg.warmup_iters))
    height = (1 + math.cos(math.pi * progress)) / 2
    return cfg.min_lr + (cfg.learning_rate - cfg.min_lr) * height


def loop(
    cfg: TrainingConfig,
    model: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    state: State,
    saver: Saver,
    log: Log,
    signals: list[int],
) -> None:
    """Evaluate, save and update in turn, until the budget is spent or a signal comes."""
    speedometer = Speedometer(objective.model, cfg.block_size, objective.device, cfg.dtype, state)
    unlogged: list[Sums] = []  # each micro-batch's, since the last line of the log
    unchecked: dict[int, tuple[Tensor, Tensor]] = {}  # by step: the loss and the gradient's norm, still on the device

    def due(interval: int | None) -> bool:
        return interval is not None and state.step > 0 and state.step % interval == 0

    def save() -> None:
        check_steps(unchecked, state, cfg)  # stops at a NaN, and warns of a spike
        saver.save(state)

    def evaluate() -> None:
        check_steps(unchecked, state, cfg)
        results = objective.evaluate(state.step)
        if not math.isfinite(results.get("val/loss", 0)):
            raise stop_at(state.step, cfg)
        state.note_evaluation(results.get("val/loss"))
        log.write(state.step, results | {"tokens": state.tokens, "seconds": state.seconds})

    if state.step == 0 and cfg.eval_at_start and not state.evaluated:
        evaluate()
    while True:
        # Ranks must agree on the time and on when to stop, though only one of them may have been signalled.
        interrupted, seconds = sum_over_ranks(len(signals), state.seconds * (rank() == 0))
        late = seconds >= 60 * (cfg.max_minutes or math.inf)
        stalled = state.stalls >= (cfg.early_stopping or math.inf)
        if interrupted or late or stalled or state.step >= cfg.max_iters:
            break
        if due(cfg.eval_interval) and not state.evaluated:
            evaluate()
            save()
            continue
        if (due(cfg.save_interval) or state.step in cfg.keep_steps) and not state.evaluated:
            save()

        started = time.perf_counter()
        lr = learning_rate(cfg, state.step, state.val_losses, seconds)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        loss, grad_norm, sums = update(cfg, model, objective, optimizer, scaler, state)
        unlogged += sums
        unchecked[state.step] = (loss, grad_norm)
        logging = due(cfg.log_interval) or state.step == cfg.max_iters
        if logging or due(cfg.eval_interval) or due(cfg.save_interval):
            check_steps(unchecked, state, cfg)  # this waits for the device, so its queued work is on the clock
        state.seconds += time.perf_counter() - started

        log.bar.update()
        if logging:  # add your own metrics here: each weight still has this step's clipped `grad`
            metrics: dict[str, Any] = {"lr": lr, "grad_norm": grad_norm}
            log.write(state.step, means_of(unlogged, "train/") | metrics | speedometer.read(state))
            unlogged.clear()
            saver.check()

    save()  # before the last evaluation, so that a failure there cannot lose the model
    saver.wait()
    if not interrupted and not state.evaluated:
        evaluate()
        save()
        saver.wait()


def update(
    cfg: TrainingConfig,
    model: nn.Module,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    state: State,
) -> tuple[Tensor, Tensor, list[Sums]]:
    """One step, which `state` moves past. Returns this rank's part of the loss, the gradient's norm and sums to log."""
    device = objective.device
    generator = torch.default_generator if device.type == "cpu" else getattr(torch, device.type)
    generator.manual_seed(seed_from(cfg.seed, state.step, rank()))  # so that a resume repeats the dropout
    optimizer.zero_grad()

    # Each micro-batch gives a sum, which is divided by the count of the whole step on all ranks. So the gradient is
    # the same however the step is split. DDP and FSDP average over ranks, which world_size undoes.
    batches = objective.next_step(state)
    count, tokens = sum_over_ranks(sum(batch.count for batch in batches), sum(batch.tokens for batch in batches))
    half = torch.float16 if cfg.dtype == "float16" else torch.bfloat16
    # DDP need only average after the last micro-batch. FSDP does after each, which keeps the gradients sharded.
    no_sync = model.no_sync if isinstance(model, DistributedDataParallel) else nullcontext
    losses, sums = [], []
    for batch in batches:
        with nullcontext() if batch is batches[-1] else no_sync():
            with torch.autocast(device.type, half, enabled=cfg.dtype != "float32"):
                loss, batch_sums = objective.loss(model, batch.to(device))  # to pretrain: model(ids, targets)
            scaler.scale(loss * (world_size() / count)).backward()
        losses.append(loss.detach())
        sums.append(batch_sums)

    scaler.unscale_(optimizer)
    weights = [weight for group in optimizer.param_groups if group.get("clipped", True) for weight in group["params"]]
    if weights and hasattr(weights[0], "device_mesh"):  # FSDP has sharded them
        grad_norm = clip_shards(weights, cfg.grad_clip)
    else:
        grad_norm = nn.utils.clip_grad_norm_(weights, cfg.grad_clip or math.inf)
    scaler.step(optimizer)
    scaler.update()

    state.step += 1
    state.rows += cfg.batch_size * cfg.gradient_accumulation_steps
    state.tokens += int(tokens)
    return torch.stack(losses).sum() / count, grad_norm, sums


def main(argv: list[str]) -> Path:
    """Returns the run's folder."""
    with open_run(argv, OBJECTIVES, __doc__) as run, explain_out_of_memory(run.config), explain_lost_rank():
        train(run)
    if dist.is_initialized():
        dist.destroy_process_group()
    return run.folder


if __name__ == "__main__":
    utils.run_command(main)
