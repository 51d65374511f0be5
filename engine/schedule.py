"""The learning rate at each step."""

import math

from trainer_config import TrainingConfig


def learning_rate(cfg: TrainingConfig, step: int, val_losses: list[tuple[int, float]]) -> float:
    """The rate of the update that follows `step` finished ones. Only the plateau schedule reads `val_losses`."""
    peak, floor, schedule = cfg.learning_rate, cfg.min_lr, cfg.lr_schedule
    if not cfg.decay_lr or schedule == "constant":
        return peak
    warmup = cfg.warmup_iters if cfg.warmup_ratio is None else math.ceil(cfg.warmup_ratio * cfg.max_iters)
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)  # never zero: no update is wasted
    end = cfg.lr_decay_iters or cfg.max_iters
    progress = min(1.0, (step - warmup) / max(1, end - warmup))
    match schedule:
        case "constant_with_warmup":
            return peak
        case "inverse_sqrt":
            timescale = warmup or 10_000
            return max(floor, peak * math.sqrt(timescale / (step - warmup + timescale)))
        case "reduce_lr_on_plateau":
            return max(floor, peak * cfg.plateau_factor ** count_plateaus(val_losses, cfg.plateau_patience))
        case "linear":
            height = 1 - progress
        case "polynomial":
            height = (1 - progress) ** cfg.polynomial_power
        case "warmup_stable_decay":
            height = min(1.0, max(0, end - step) / (cfg.decay_fraction * end))
        case "cosine_with_restarts":
            into, period = float(step - warmup), float(cfg.restart_period)
            while into >= period and cfg.restart_period_mul > 1:
                into, period = into - period, period * cfg.restart_period_mul
            height = (1 + math.cos(math.pi * (into % period) / period)) / 2
        case _:
            height = (1 + math.cos(math.pi * progress)) / 2
    return floor + (peak - floor) * height


def count_plateaus(val_losses: list[tuple[int, float]], patience: int) -> int:
    best, waited, plateaus = math.inf, 0, 0
    for _, loss in val_losses:
        best, waited = (loss, 0) if loss < best - 1e-4 * abs(loss) else (best, waited + 1)
        if waited > patience:
            waited, plateaus = 0, plateaus + 1
    return plateaus
