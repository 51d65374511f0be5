"""What a loss logs. `metrics.means` turns many of these into means that are exact however they were split."""

from torch import Tensor

Sums = dict[str, tuple[Tensor | float, Tensor | float]]  # name -> (a sum, what it is a sum over)
