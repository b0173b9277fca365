"""Calibration and evaluation data: files are read as rows, rows as documents, and documents as token sequences."""
