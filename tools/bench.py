"""Starts the benchmark, which is in a checkout's bench/: python -m tools.bench --help"""

from utils import HOME, UserError, run_command


def main(argv: list[str]) -> None:
    if not (HOME / "bench").is_dir():
        raise UserError("the benchmark is not installed with trainlet; run `python -m tools.bench` in a checkout")
    from bench import cases

    cases.main(argv)


if __name__ == "__main__":
    run_command(main)
