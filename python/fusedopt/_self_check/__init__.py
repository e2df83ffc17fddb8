"""What `python -m fusedopt` runs."""
