"""Studies of many runs: tuning, comparing, and reproducing the papers."""
