"""Carry out a plan: read, compute and write, on threads and a GPU."""
