"""A record of the ops of one forward pass, from which any of their results can be rebuilt."""
