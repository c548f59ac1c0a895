"""The minibatch gradient of MLPs whose weights do not fit a thread block's registers."""
