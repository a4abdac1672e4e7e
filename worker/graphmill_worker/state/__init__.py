"""What stays on the device between tasks: sessions, their variables, and the memory budget."""
