"""Meters: for the peak of a step, for the cost of one kernel, and for free memory."""
