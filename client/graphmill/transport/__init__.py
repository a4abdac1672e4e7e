"""Carries calls and tensors to the scheduler and back, by blocking or on an event loop."""
