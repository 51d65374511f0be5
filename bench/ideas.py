"""The `ideas` case: the dial's loss and training time with one idea taken away, at equal steps."""

from typing import Any

from bench.dial_runs import DialRuns
from bench.race import Trial, print_table

WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the n-gram table": {"ngram": 1},
    "the table's own rule": {"ngram_lr": "null"},
    "recall": {"recall": 0},
    "a head of its own": {"tie_embeddings": True},
    "Muon": {"switch": "adamw_for_muon", "muon_lr": 0.006},  # the best of 0.0015 to 0.012 at depth 2
    "zero-started projections": {"zero_init": False},
    "rotary positions": {"positions": "learned"},
    "the flat rate": {"lr_schedule": "cosine"},
    "token shift": {"token_shift": False},
    "squared ReLU": {"mlp": "gelu"},
    "QK norm": {"qk_norm": False},
    "bfloat16": {"dtype": "float32"},
    "plain products for short rows": {"switch": "fused_attention"},
    "keeping freed memory": {"switch": "untuned"},
}


def take_ideas_away(runs: DialRuns, steps: int) -> None:
    """Each round has a new seed."""
    trials: dict[str, list[Trial]] = {name: [] for name in WITHOUT}
    for seed in range(1, runs.race.repeats + 1):
        for name, settings in WITHOUT.items():
            trials[name].append(runs.run(steps, f"without {name}", seed=seed, **settings))
    title = f"{steps} steps at depth {runs.settings['depth']}; a ratio above 1 is faster than the whole dial. Without:"
    print_table(title, "seconds", trials, list(WITHOUT)[1:], "nothing")
