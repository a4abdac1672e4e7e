"""`graphmill doctor --device`: real jobs on one device, checked against plain PyTorch on the CPU.

They take a user's whole path, through a private scheduler and worker. Their models are small and
made on the spot, so nothing is downloaded.
"""
