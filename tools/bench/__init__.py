"""The benchmark and its peers. It is run from a checkout, and is not in the wheel."""
