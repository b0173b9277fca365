"""What lowbit tells its user: reports, progress, plots and the wording of messages."""
