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
from engine.metrics import Log, Means
from engine.optim import build_optimizer, load_optimizer, model_shards, optimizer_shards
from engine.run import Run, open_run
from engine.schedule import learning_rate
from engine.signals import catch_signals
from objectives import Objective, build_objective
from utils import UserError, gather, say, sum_over_ranks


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


def train(run: Run) -> None:
    config, cfg = run.config, run.config.training

    # ---- devices
    device = utils.pick_device(cfg.device)
    dtype = utils.pick_dtype(cfg.dtype, device)
    hardware.tune(device)
    parallel.join_ranks(config, device)

    # ---- data, and the plan: an empty model is enough to work out the budget and the memory
    checkpoint = run.last_checkpoint()
    state = checkpoint.state if checkpoint else State()
    objective = build_objective(run, device, dtype)
    data = objective.data
    model, borrowed = plan_model(run, objective.arch)  # checkpoints leave out the frozen, `borrowed` weights
    hardware.settle_budget(cfg, model, data.rows_per_epoch * data.repeats, data.tokens_per_row)
    flops, peak = hardware.flops_per_token(model, cfg.block_size), hardware.peak_flops(device, dtype)
    data.report(cfg.max_iters * cfg.rows_per_step)
    hardware.announce(model, config, device, dtype, peak, data.tokens_per_row)
    if cfg.dry_run:
        return

    # ---- model and optimiser
    build_model(run, model, checkpoint, device, dtype, hardware.should_compile(model, config, device))
    objective.attach(model)
    if cfg.eval_only:
        Log(run, state.step).write(state.step, objective.evaluate(state.step))
        return
    wrapped = parallel.wrap(model.train(), config.parallel)
    optimizer = build_optimizer(model, config, dtype)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    scaler = torch.GradScaler(device.type, enabled=dtype == "float16")  # small gradients would vanish in float16
    if checkpoint:
        say(f"resuming from {checkpoint.folder}")
        load_optimizer(model, optimizer, checkpoint.tensors("optim"))
        if state.scaler:
            scaler.load_state_dict(state.scaler)

    run.begin(objective.arch, objective.tokenizer.dumps(), data.fingerprint, state.step, partial=bool(borrowed))
    saver = Saver(run.folder, cfg, state.step if checkpoint else None, background=device.type != "cpu")
    log, means = Log(run, state.step), Means()
    unchecked: dict[int, Tensor] = {}

    def save() -> None:
        stop_if_diverged(unchecked)
        state.scaler = scaler.state_dict()
        saver.save(state, {"model": model_shards(model, borrowed), "optim": optimizer_shards(model, optimizer)})

    # ---- the loop
    with catch_signals() as signals:
        clock, logged_seconds, logged_tokens = time.perf_counter(), state.seconds, state.tokens
        first_step = state.step
        while True:
            # Ranks must agree on when to stop, though only one may have been signalled.
            interrupted, late = sum_over_ranks(len(signals), state.seconds >= 60 * (cfg.max_minutes or math.inf))
            finished = state.step >= cfg.max_iters or late > 0
            at_interval = state.step % cfg.eval_interval == 0 and (state.step > 0 or cfg.eval_at_start)
            evaluating = (finished or at_interval) and not state.evaluated and not interrupted
            if evaluating:
                stop_if_diverged(unchecked)
                if finished:  # first, so that a failing evaluation cannot lose the model
                    save()
                    saver.wait()
                results = objective.evaluate(state.step)
                if not math.isfinite(results["val/loss"]):
                    raise UserError(f"the validation loss is not finite at step {state.step}; lower learning_rate")
                state.val_losses.append((state.step, results["val/loss"]))
                log.write(state.step, results | {"tokens": state.tokens, "seconds": state.seconds})
            on_schedule = evaluating or (
                cfg.save_interval and state.step % cfg.save_interval == 0 and state.step > first_step
            )
            if (on_schedule and state.step > 0) or finished or interrupted:
                save()
            if finished or interrupted:
                break
            saver.check()
            clock = time.perf_counter() if evaluating else clock  # evaluation is not training time

            # one update
            utils.seed_device(
                device, utils.seed_from(cfg.seed, state.step, utils.rank())
            )  # dropout repeats after a resume
            lr = learning_rate(cfg, state.step, state.val_losses)
            for group in optimizer.param_groups:
                group["lr"] = lr * group["scale"]
            loss = accumulate(wrapped, objective, state, scaler, means)
            scaler.unscale_(optimizer)
            grad_norm = parallel.clip_gradients(parameters, cfg.grad_clip)
            scaler.step(optimizer)
            scaler.update()
            for parameter in parameters:
                parameter.grad = None
            state.step += 1
            # A scaler skips a step whose gradient overflowed, which is routine.
            unchecked[state.step] = loss if scaler.is_enabled() else loss + grad_norm

            logging = state.step % cfg.log_interval == 0 or state.step == cfg.max_iters
            if logging or state.step % cfg.eval_interval == 0:
                stop_if_diverged(unchecked)  # this waits for the device, so the clock is right too
            now = time.perf_counter()
            state.seconds, clock = state.seconds + now - clock, now
            log.bar.update()
            if logging:
                speed = (state.tokens - logged_tokens) / (state.seconds - logged_seconds)
                logged_seconds, logged_tokens = state.seconds, state.tokens
                values = {"lr": lr, "grad_norm": grad_norm.item(), "tokens": state.tokens, "seconds": state.seconds}
                values |= {"tokens_per_s": speed, "mfu": speed * flops / (peak * utils.world_size())}
                log.write(state.step, means.read() | values)
        saver.wait()
    log.close()

    commands = run.commands()
    if interrupted:
        say(f"saved step {state.step} in {run.folder}\nresume:  {commands['resume']}")
        raise SystemExit(128 + max(gather(signals[0] if signals else 0)))
    objective.show_sample()
    more = f"max_iters={2 * state.step}" + f" max_minutes={2 * (cfg.max_minutes or 0):g}" * bool(late)
    say(f"saved step {state.step} in {run.folder}\nsample:  {commands['sample']}\nresume:  {commands['resume']} {more}")


def main(argv: list[str]) -> None:
    with open_run(argv, __doc__) as run, hardware.explain_failures(run.config.training):
        train(run)
    parallel.leave_ranks()


if __name__ == "__main__":
    utils.run_command(main)
