"""Logging to Weights & Biases: online if that works, and else offline."""

import os
from dataclasses import dataclass
from typing import Any

from settings import Launch
from utils import require, say


@dataclass
class Wandb:
    """A listener of the log. It keeps one run id across resumes."""

    launch: Launch

    def __call__(self, event: str, row: dict) -> None:
        if event == "start":
            self.run = start_wandb(self.launch)
            self.run.define_metric("*", step_metric="iter")  # not wandb's own step, which drops replayed steps
        elif event == "row":
            self.run.log(row)
        else:
            self.run.finish()


def start_wandb(launch: Launch) -> Any:
    wandb, folder, config = require("wandb"), launch.folder, launch.config
    mode = os.getenv("WANDB_MODE")
    options: dict = {
        "project": config.wandb_project,
        "name": config.wandb_run_name or folder.name,
        "dir": folder,
        "id": launch.record["id"],
        "resume": "allow",  # offline too, or syncing a later launch would replace the earlier curve
        "config": config.model_dump(),
        "settings": wandb.Settings(
            init_timeout=30,
            finish_timeout=30,
            console="off",
            # The command line, uncommitted edits and a git remote's address may hold secrets.
            x_disable_meta=True,
            save_code=False,
            disable_git=True,
        ),
    }
    logged_in = wandb.login(prompt=False, verify=False)
    if logged_in and mode not in ("offline", "disabled"):
        try:
            return wandb.init(**options)
        except Exception as error:  # the client's errors share no base class
            say(f"warning: wandb's server failed, and training goes on without it ({str(error)[:200]})")
    why = "not online" if logged_in or mode else "not logged in"
    say(f"wandb is {why}: logging offline, for `wandb sync` later")
    return wandb.init(**options, mode="disabled" if mode == "disabled" else "offline")
