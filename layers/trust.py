"""The kernels that engine/kernel_checks.py has seen agree with the plain path in this run."""

trusted: dict[str, str] = {}  # by the kernel's name, the type of device that it was checked on
