"""Write a checkable task for GRPO, sorting five digits, in GSM8K's shape: python examples/sorting.py sorting.jsonl"""

import json
import random
import sys
from pathlib import Path

numbers = map(str, random.Random(0).sample(range(10_000, 100_000), 8000))
rows = ({"question": f"sort {digits}", "answer": "".join(sorted(digits))} for digits in numbers)
Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows))
