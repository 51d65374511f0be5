"""Draw loss, learning rate and throughput.

python -m tools.plot out_dir=RUN                      writes the run's metrics.png
python -m tools.plot out_dir=RUN,OTHER to=both.png x=seconds
"""

from pathlib import Path
from typing import Literal

from pydantic import Field

from engine.plot import draw
from options import find_run, parse_options
from trainer_config import Names, Section
from utils import run_command, say


class Options(Section):
    """The keys of this command."""

    out_dir: Names = []  # the runs, separated by commas; none: the one in config.yaml
    to: str | None = Field(None, pattern=r"\.(png|svg|pdf)$")  # null: metrics.png, in the run if it is one
    x: Literal["iter", "tokens", "seconds"] = "iter"  # the horizontal axis


def main(argv: list[str]) -> None:
    options = parse_options(Options, argv, __doc__)
    runs = [find_run(name) for name in options.out_dir] or [find_run(None)]
    to = Path(options.to or (runs[0] / "metrics.png" if len(runs) == 1 else "metrics.png"))
    to.parent.mkdir(parents=True, exist_ok=True)
    draw(runs, to, options.x)
    say(f"wrote {to}")


if __name__ == "__main__":
    run_command(main)
