"""Files to tokens to batches."""
