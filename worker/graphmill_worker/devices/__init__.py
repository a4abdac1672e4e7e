"""The hardware, a CPU or a GPU, behind one interface, and the event manager that times it."""
