"""The installed command. The trainer itself is the flat files that a wheel places beside this one."""
