"""Compiled loops over arrays. Each is serial and releases the GIL; callers supply the threads."""
