"""Only the train.py of an older `trainlet init core=true` imports this."""

from trainlet.places import OLD_COPY

raise SystemExit(f"error: {OLD_COPY}")
