"""Write a checkable task for GRPO, in GSM8K's shape: python examples/arithmetic.py sums.jsonl"""

import json
import sys
from pathlib import Path

rows = [{"question": f"{a}+{b}", "answer": str(a + b)} for a in range(10, 100) for b in range(10, 100)]
Path(sys.argv[1]).write_text("".join(json.dumps(row) + "\n" for row in rows))
