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
import time

import torch
from torch import Tensor, nn

from engine import hardware, parallel
from engine.build import build_model, plan_model
from engine.checkpoint import Saver, State
from engine.launch import open_run
from engine.metrics import Log, Means
from engine.optim import build_optimizer, load_optimizer, model_shards, optimizer_shards
from engine.run import Run
from engine.schedule import learning_rate
from engine.signals import catch_signals
from model import Model
from objectives import Objective, build_objective
from utils import UserError, gather, say, sum_over_ranks


def train(run: Run) -> None:
    """Set everything up, and hand it to `loop`."""
    config, cfg = run.config, run.config.training

    # ---- devices
    device = utils.pick_device(cfg.device)
    dtype = utils.pick_dtype(cfg.dtype, device)
    hardware.tune(device, config.parallel.sharded)
    parallel.join_ranks(config, device)

    # ---- where we are, and the data. The objective turns data into batches, and batches into a loss.
    checkpoint = run.last_checkpoint()
    state = checkpoint.state if checkpoint else State()
    objective = build_objective(run, device, dtype)
    data = objective.data
    state.validate_on(objective.val_data)

    # ---- the plan: a model without values is enough to work out the number of steps and the memory
    model = plan_model(run, objective.arch)
    hardware.settle_budget(cfg, model, state, data.rows_per_epoch * data.repeats, data.tokens_per_row)
    rows_left = max(0, cfg.max_iters - state.step) * cfg.rows_per_step
    data.report(state.rows + rows_left)
    hardware.announce(model, config, device, dtype, rows_left, data.tokens_per_row)
    if cfg.dry_run:
        return

    # ---- the model
    build_model(run, model, checkpoint, device, dtype, compiled=hardware.should_compile(model, config, device))
    objective.attach(model)
    if cfg.eval_only:
        Log(run, state.step).write(state.step, objective.evaluate(state.step))
        return

    # ---- the optimiser
    optimizer = build_optimizer(model, config, dtype)
    scaler = torch.GradScaler(device.type, enabled=dtype == "float16")  # small gradients would vanish in float16
    if checkpoint:
        say(f"resuming from {checkpoint.folder}")
        load_optimizer(model, optimizer, checkpoint.tensors("optim"))
        if state.scaler:
            scaler.load_state_dict(state.scaler)

    # ---- train
    run.begin(objective.arch, objective.tokenizer.dumps(), data.fingerprint, state.step)
    with catch_signals() as signals:
        loop(run, model, objective, optimizer, scaler, state, signals)
    if signal := max(gather(max(signals, default=0))):
        run.say_what_next(state, finished=False)
        raise SystemExit(128 + signal)
    objective.show_sample()
    run.say_what_next(state, finished=True)


def loop(
    run: Run,
    model: Model,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    scaler: torch.GradScaler,
    state: State,
    signals: list[int],
) -> None:
    """Evaluate, save and update in turn, until the budget is spent or a signal comes."""
    cfg, device = run.config.training, objective.device
    wrapped = parallel.wrap(model.train(), run.config.parallel)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    saver = Saver(run.folder, run.config, state.step if run.resumed else None, background=device.type != "cpu")
    log, means = Log(run, state.step), Means()
    speedometer = hardware.Speedometer(model, cfg.block_size, device, objective.dtype, state)
    unchecked: dict[int, Tensor] = {}  # by step: a number that is finite if that step went well

    def due(interval: int | None) -> bool:
        return interval is not None and state.step > 0 and state.step % interval == 0

    def save() -> None:
        stop_if_diverged(unchecked)
        state.scaler = scaler.state_dict()
        saver.save(state, {"model": model_shards(model, run.borrowed), "optim": optimizer_shards(model, optimizer)})

    def evaluate() -> None:
        stop_if_diverged(unchecked)
        results = objective.evaluate(state.step)
        stop_if_diverged({state.step: torch.tensor(results["val/loss"])})
        state.val_losses.append((state.step, results["val/loss"]))  # this step is now `evaluated`
        log.write(state.step, results | {"tokens": state.tokens, "seconds": state.seconds})

    if state.step == 0 and cfg.eval_at_start and not state.evaluated:
        evaluate()
    while True:
        # Ranks must agree on when to stop, though only one of them may have been signalled.
        interrupted, late = sum_over_ranks(len(signals), state.seconds >= 60 * (cfg.max_minutes or math.inf))
        if interrupted or late or state.step >= cfg.max_iters:
            break
        if due(cfg.eval_interval) and not state.evaluated:
            evaluate()
            save()
        elif due(cfg.save_interval):
            save()
        saver.check()

        # ---- one update
        started = time.perf_counter()
        utils.seed_device(device, utils.seed_from(cfg.seed, state.step, utils.rank()))  # so a resume repeats dropout
        lr = learning_rate(cfg, state.step, state.val_losses)
        for group in optimizer.param_groups:
            group["lr"] = lr * group["scale"]  # Muon and the embeddings may have their own multiple
        loss = accumulate(wrapped, objective, state, scaler, means)
        scaler.unscale_(optimizer)
        grad_norm = parallel.clip_gradients(parameters, cfg.grad_clip)
        scaler.step(optimizer)
        scaler.update()
        for parameter in parameters:
            parameter.grad = None
        state.step += 1

        # ---- bookkeeping
        unchecked[state.step] = loss if scaler.is_enabled() else loss + grad_norm  # a scaler skips overflows itself
        logging = due(cfg.log_interval) or state.step == cfg.max_iters
        if logging or due(cfg.eval_interval) or due(cfg.save_interval):
            stop_if_diverged(unchecked)  # this waits for the device, so its queued work is on the clock
        log.bar.update()
        state.seconds += time.perf_counter() - started
        if logging:
            log.write(state.step, means.read() | {"lr": lr, "grad_norm": grad_norm.item()} | speedometer.read(state))

    save()  # before the last evaluation, so that a failure there cannot lose the model
    saver.wait()
    if not interrupted and not state.evaluated:
        evaluate()
        save()
        saver.wait()
    log.close()


def accumulate(model: nn.Module, objective: Objective, state: State, scaler: torch.GradScaler, means: Means) -> Tensor:
    """Leave one step's gradient in the model, and move `state` past its data. Returns this rank's part of the loss."""
    batches = objective.next_step(state)
    # Each micro-batch gives a sum, which is divided by the count of the whole step on all ranks. So the gradient is
    # the same however the step is split. The wrapper will average over ranks, which world_size undoes.
    count, tokens = sum_over_ranks(sum(batch.count for batch in batches), sum(batch.tokens for batch in batches))
    losses = []
    for batch in batches:
        with parallel.gradient_sync(model, enabled=batch is batches[-1]):
            with utils.autocast(objective.device, objective.dtype):
                loss, sums = objective.loss(model, batch.to(objective.device))
            scaler.scale(loss * (utils.world_size() / count)).backward()
        losses.append(loss.detach())
        means.add(sums, "train/")
    state.rows += objective.config.training.rows_per_step
    state.tokens += int(tokens)
    return torch.stack(losses).sum()


def stop_if_diverged(unchecked: dict[int, Tensor]) -> None:
    """Reading a number makes the host wait for the device, so steps are checked in bunches, and before every save."""
    values = torch.stack(list(unchecked.values())).tolist() if unchecked else []
    bad = [step for step, value in zip(unchecked, values, strict=True) if not math.isfinite(value)]
    unchecked.clear()
    if bad := [step for steps in gather(bad) for step in steps]:
        raise UserError(
            f"the loss or its gradient is not finite at step {min(bad)}; nothing from then on was saved: "
            "go on with init_from=resume and a lower learning_rate"
        )


def main(argv: list[str]) -> None:
    with open_run(argv, __doc__) as run, hardware.explain_failures(run.config):
        train(run)
    parallel.leave_ranks()


if __name__ == "__main__":
    utils.run_command(main)
