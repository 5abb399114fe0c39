"""The commands that set up, run and maintain a federation's parties."""
