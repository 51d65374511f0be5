"""How far a stored run has come."""

import math
from pathlib import Path
from typing import Any

from checkpoint import State, saved_steps
from resume import find_checkpoint


def saved_state(run: Path) -> State | None:
    """That of its newest checkpoint, whose tensors are not read."""
    return find_checkpoint(run, "last", kinds=()).state if saved_steps(run) else None


def is_finished(record: dict[str, Any], state: State) -> bool:
    """Whether a resume would have nothing to do. `record` is its run.json."""
    settings = record["settings"]
    last_step = record["last_step"]
    late = state.seconds >= 60 * (settings.get("training.max_minutes") or math.inf)
    stalled = state.stalls >= (settings.get("training.early_stopping") or math.inf)
    return state.evaluated and (state.step >= last_step or late or stalled)
