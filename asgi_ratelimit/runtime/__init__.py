"""What the rest needs from the process: waiting, threads, forks, clocks and the log."""
