"""Loops that numba compiles on first use. It is slow to import, so import these modules late."""
