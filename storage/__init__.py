"""Bytes to and from the disk and the network."""
