"""What it takes to live in a user's process: its forks, Ctrl-C, timeouts, CUDA graphs, and a lack of C modules."""
