from tools.bench.cases import main
from utils import run_command

run_command(main)
